"""The containers that torch knows: its pytrees, packed sequences and modules."""

from __future__ import annotations

from typing import Any

import torch

from ..._base.capabilities import Branch, Indices
from ..._base.locations import CPU
from ..._base.private import confirm, private_api

#: As ``PackedSequence.to`` has it: the batch sizes stay on the host, and only the data is cast.
_PACKED = Indices("torch", {1: CPU, 2: None, 3: None})


@private_api(
    "torch's registry of pytrees",
    fallback="a class that only torch knows as a container needs devctx.register_container",
)
def _pytrees() -> Any:
    """The trial takes a dict apart by its entry, and puts it together again."""
    from torch.utils._pytree import SUPPORTED_NODES

    branch = _branch({"a": 1}, SUPPORTED_NODES[dict])
    found = branch.children, branch.keys, branch.rebuild([2])
    confirm(found == ([1], ["a"], {"a": 2}), "it does not take a dict apart and rebuild it")
    return SUPPORTED_NODES


def flatten_node(node: object) -> Branch | None:
    """Open one level of an object whose exact class is one of torch's pytrees."""
    entry = (_pytrees() or {}).get(type(node))
    if entry is None:
        return None
    return _branch(node, entry)


def _branch(node: object, entry: Any) -> Branch:
    """Open a node by its entry in the registry. An entry need not know its children's keys."""
    children, context = entry.flatten_fn(node)
    keys, attributes = None, False
    if entry.flatten_with_keys_fn:
        steps = [step for step, _ in entry.flatten_with_keys_fn(node)[0]]
        keys, attributes = Branch.keys_of(steps)
    return Branch([*children], lambda new: entry.unflatten_fn(new, context), keys, attributes)


def index_children(node: tuple[Any, ...]) -> Indices | None:
    """A packed sequence is the one tuple of torch's that has indices."""
    return _PACKED if isinstance(node, torch.nn.utils.rnn.PackedSequence) else None


def moves_itself(node: object) -> bool:
    """A module's ``to`` would move its parameters in place, also on a shallow copy."""
    return callable(getattr(node, "to", None)) and not isinstance(node, torch.nn.Module)


def module_arrays(node: Any) -> dict[str, Any] | None:
    """Return a module's parameters and buffers, or a graph's tensors, by their names."""
    if isinstance(node, torch.nn.Module):
        return dict([*node.named_parameters(), *node.named_buffers()])
    if moves_itself(node) and hasattr(node, "stores") and hasattr(node, "to_dict"):
        return dict(node.to_dict())  # It is a graph of PyTorch Geometric's.
    return None
