"""A bridged call under ``torch.compile``: one custom operator forward, and one backward.

All that the compiler needs is in an operator's arguments, output shapes included. So sizes can
stay symbolic, and a graph from torch's on-disk cache cannot belong to a different ``out_like``.
"""

# No postponed annotations here: torch reads each operator's schema from them.
import ast
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...plugin import DevctxError, private
from ...plugin.autodiff import Call, Slot, Spec, bridges, spread, unsupported

_TENSOR, _INT, _FLOAT = b"tensor", b"int", b"float"
_in_transform = private("torch._C:_are_functorch_transforms_active") or (lambda: False)
_compiled: set[object] = set()  # A backward graph can outlive every other reference to one.


def tracing() -> bool:
    """Whether ``torch.compile``, ``torch.export`` or ``make_fx`` is recording this thread."""
    if torch.compiler.is_dynamo_compiling():
        return True
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def check_mode(tensors: Sequence[Tensor]) -> None:
    """A custom operator would give these a zero gradient, without a word."""
    if _in_transform():
        raise unsupported("torch.func transforms (grad, jvp, vmap); use torch.autograd")
    for tensor in tensors:
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise unsupported("forward mode")


def _literal(tree: Any, tensors: list[Any], ints: list[int], floats: list[float]) -> str:
    """The structure as a Python literal. Tensors and numbers go into the lists instead."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return repr(_TENSOR)
    if tree is None or isinstance(tree, (bool, str)):
        return repr(str(tree) if isinstance(tree, str) else tree)
    if isinstance(tree, (int, torch.SymInt)):
        ints.append(tree)
        return repr(_INT)
    if isinstance(tree, float):
        floats.append(tree)
        return repr(_FLOAT)
    if type(tree) is dict:
        items = [f"{key!r}: {_literal(x, tensors, ints, floats)}" for key, x in tree.items()]
        return "{" + ", ".join(items) + "}"
    if type(tree) in (list, tuple, torch.Size):
        text = "".join([_literal(x, tensors, ints, floats) + ", " for x in tree])
        return f"[{text}]" if type(tree) is list else f"({text})"
    raise DevctxError(
        "under torch.compile, a bridge takes tensors, numbers, strings and None, "
        f"in plain tuples, lists and dicts, and not a {type(tree).__name__}"
    )


def _map(function: Any, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, x) for key, x in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)([_map(function, x) for x in tree])
    return function(tree)


def trace(bridge: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []
    likes: list[Tensor] = []
    ints: list[int] = []
    floats: list[float] = []
    strays: list[Any] = []
    inputs = _literal((args, kwargs), tensors, ints, floats)
    check_mode(tensors)
    if getattr(forward_ad, "_current_level", -1) >= 0:  # Traced tensors may hide their tangents.
        raise unsupported("forward mode")
    like = bridge.out_like(*args, **kwargs)
    results = _literal(like, likes, strays, strays)
    if strays:
        raise DevctxError("out_like returned a number, which is not an array")
    sizes = [size for y in likes for size in y.shape]
    layout = "".join([f"({len(y.shape)}, '{y.dtype}'), " for y in likes])
    call = f"({bridge.key!r}, {inputs}, {results}, [{layout}])"
    outputs = list(torch.ops.devctx.bridge(tensors, ints, floats, sizes, call))
    return _map(lambda y: None if y is None else outputs.pop(0), like)


def _decode(call: str, ints: Sequence[int], floats: Sequence[float]) -> Call:
    key, inputs, results, _ = ast.literal_eval(call)
    _compiled.add(bridges[key])

    def fill(template: Any) -> Any:
        values = {_TENSOR: map(Slot, itertools.count()), _INT: iter(ints), _FLOAT: iter(floats)}
        return _map(lambda x: next(values[x]) if x in values else x, template)

    return bridges[key].start("torch", fill(inputs), fill(results))


def _specs(call: str, sizes: Sequence[int]) -> list[Spec]:
    rest = iter(sizes)
    return [
        Spec(tuple(itertools.islice(rest, ndim)), dtype.removeprefix("torch."))
        for ndim, dtype in ast.literal_eval(call)[3]
    ]


def _as_promised(tensor: Tensor) -> Tensor:
    """The compiler relies on a new tensor's strides and alignment."""
    fresh = tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
    if fresh and not tensor.storage_offset() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


@torch.library.custom_op("devctx::bridge", mutates_args=())  # type: ignore[untyped-decorator]
def _forward(
    tensors: list[Tensor], ints: list[int], floats: list[float], sizes: list[int], call: str
) -> list[Tensor]:
    outputs, _ = _decode(call, ints, floats).forward(tensors, expected=_specs(call, sizes))
    return list(map(_as_promised, outputs))


def _forward_fake(tensors: list[Tensor], ints: Any, floats: Any, sizes: Any, call: str) -> Any:
    first = next((x for x in tensors if not x.is_cpu), tensors[0])
    specs = _specs(call, sizes)
    return [first.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in specs]


@torch.library.custom_op("devctx::bridge_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _backward(
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    grads: list[Tensor],
    wanted: list[int],
    call: str,
) -> list[Tensor]:
    rest = iter(grads)
    given = [next(rest) if ok else None for ok in _differentiable(call)]
    found = _decode(call, ints, floats).backward(tensors, wanted, given)
    return [
        tensors[i].new_zeros(tensors[i].shape) if grad is None else _as_promised(grad)
        for i, grad in zip(wanted, found, strict=True)
    ]


def _backward_fake(tensors: Any, ints: Any, floats: Any, grads: Any, wanted: Any, call: str) -> Any:
    return [tensors[i].new_empty(tensors[i].shape) for i in wanted]


def _differentiable(call: str) -> list[bool]:
    return [spec.differentiable for spec in _specs(call, ())]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    tensors, ctx.ints, ctx.floats, ctx.sizes, ctx.call = inputs
    ctx.wanted = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grads: list[Any]) -> Any:
    if torch.is_grad_enabled():
        raise unsupported("second-order gradients (create_graph=True)")
    tensors = list(ctx.saved_tensors)
    given = list(itertools.compress(grads, _differentiable(ctx.call)))
    found = _backward(tensors, ctx.ints, ctx.floats, given, ctx.wanted, ctx.call)
    # torch takes an empty list for a list of tensors, and expects the same back.
    lists: list[Any] = [None if each else [] for each in (ctx.ints, ctx.floats, ctx.sizes)]
    return spread(found, ctx.wanted, len(tensors)), *lists, None


_forward.register_fake(_forward_fake)
_backward.register_fake(_backward_fake)
_forward.register_autograd(_gradients, setup_context=_save)
