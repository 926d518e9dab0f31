"""The containers that torch knows: its pytrees, packed sequences and modules."""

from __future__ import annotations

from typing import Any

import torch

from ...plugin import CPU, Branch, Indices, private

_pytrees = private("torch.utils._pytree:SUPPORTED_NODES") or {}
#: As ``PackedSequence.to`` has it: the batch sizes stay on the host, and only the data is cast.
_PACKED = Indices("torch", {1: CPU, 2: None, 3: None})


def flatten_node(node: object) -> Branch | None:
    if (entry := _pytrees.get(type(node))) is None:
        return None
    children, context = entry.flatten_fn(node)
    keys, attributes = None, False
    if entry.flatten_with_keys_fn:
        steps = [step for step, _ in entry.flatten_with_keys_fn(node)[0]]
        keys, attributes = Branch.keys_of(steps)
    return Branch([*children], lambda new: entry.unflatten_fn(new, context), keys, attributes)


def index_children(node: tuple[Any, ...]) -> Indices | None:
    return _PACKED if isinstance(node, torch.nn.utils.rnn.PackedSequence) else None


def module_arrays(node: Any) -> dict[str, Any] | None:
    if not isinstance(node, torch.nn.Module):
        return None
    return dict([*node.named_parameters(), *node.named_buffers()])
