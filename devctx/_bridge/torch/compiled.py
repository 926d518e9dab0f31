"""A bridged call under ``torch.compile``: one custom operator forward, and one backward.

All that the compiler needs is in an operator's arguments, output shapes included. So sizes can
stay symbolic, and a graph from torch's on-disk cache cannot belong to a different ``out_like``.

Dynamo traces `trace` and what that calls. So those functions keep to the Python that it can follow:
lists where a generator would do, and no object but tensors, numbers, strings and plain containers.
"""

# No postponed annotations here: torch reads each operator's schema from them.
import ast
import enum
import functools
import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
import wrapt
from torch import Tensor

from ..._adapters.torch import forward_mode
from ..._base.errors import DevctxError
from ..interface import Call, Pass, Slot, Spec, bridges, differentiable, spread, unsupported
from . import eager

_TENSOR, _INT, _FLOAT = b"tensor", b"int", b"float"
#: Part of each call, so that torch's cache on disk gives no graph for other operators' schemas.
_VERSION = 2
_members: dict[bytes, enum.Enum] = {}
_compiled: set[object] = set()  # A backward graph can outlive every other reference to one.


def tracing() -> bool:
    """Whether ``torch.compile``, ``torch.export`` or ``make_fx`` is recording this thread."""
    if torch.compiler.is_dynamo_compiling():
        return True
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def _literal(tree: Any, tensors: list[Any], ints: list[int], floats: list[float]) -> str | None:
    """The structure as a Python literal, if it has one. Tensors and numbers go into the lists."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return repr(_TENSOR)
    if isinstance(tree, enum.Enum):
        return _member(tree)
    if tree is None or type(tree) in (bool, str):
        return repr(tree)
    if type(tree) in (int, torch.SymInt):
        ints.append(tree)
        return repr(_INT)
    if type(tree) in (float, torch.SymFloat):
        floats.append(tree)
        return repr(_FLOAT)
    if type(tree) not in (dict, list, tuple, torch.Size):
        return None
    if type(tree) is dict and any([type(key) not in (str, int) for key in tree]):  # noqa: C419
        return None
    children = list(tree.values() if type(tree) is dict else tree)
    parts = [_literal(child, tensors, ints, floats) for child in children]
    if any([part is None for part in parts]):  # noqa: C419
        return None
    if type(tree) is dict:
        return "{" + ", ".join([f"{key!r}: {x}" for key, x in zip(tree, parts, strict=True)]) + "}"
    text = "".join([f"{part}, " for part in parts])
    if type(tree) is list:
        return f"[{text}]"
    return f"({text})"


def _member(member: enum.Enum) -> str:
    """A literal that stands for a member of an enum."""
    key = f"{type(member).__qualname__} {id(member)}".encode()
    _members[key] = member
    return repr(key)


def _map(function: Any, tree: Any) -> Any:
    """Apply a function to each leaf of plain containers, in a way that Dynamo can trace."""
    if isinstance(tree, dict):
        return {key: _map(function, x) for key, x in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)([_map(function, x) for x in tree])
    return function(tree)


def trace(bridge: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `_trace`, but only ``torch.compile`` can fall back to an eager call."""
    traced = _trace(bridge, args, kwargs)
    if traced is None and not torch.compiler.is_dynamo_compiling():  # It would record a constant.
        raise DevctxError(
            "a bridge needs out_like to be traced, and no torch.func transform. "
            "devctx.info() names any other cause."
        )
    return traced


def _trace(bridge: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Put the call in the graph, and return its result in a list, or None if it cannot go there.

    The operator takes lists of tensors and numbers. All else, such as the bridge's key and the
    structure of the arguments, is written into one string.
    """
    if not _private_apis_work():  # A transform or a tangent could then go unseen.
        return None
    if forward_mode.may_be_on():  # Traced tensors may hide their tangents.
        raise unsupported("forward mode in compiled code")
    if eager.may_be_in_transform():  # It would give a custom operator a zero gradient.
        return None
    if bridge.out_like is None and bridge.framework != "jax":
        return None
    tensors: list[Tensor] = []
    ints: list[int] = []
    floats: list[float] = []
    inputs = _literal((args, kwargs), tensors, ints, floats)
    if inputs is None or not tensors:
        return None
    if bridge.out_like is None:  # The graph then holds for these sizes and numbers only.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        ints, floats = [guard_scalar(x) for x in ints], [guard_scalar(x) for x in floats]
        specs = [(tuple([guard_scalar(n) for n in x.shape]), f"{x.dtype}") for x in tensors]
        outline = _outline(f"({bridge.key!r}, {inputs}, None)", specs, ints, floats)
        if outline is None:
            return None
        like, results, outputs = _thaw(outline[0]), outline[1], outline[2]
    else:
        like, likes, strays = bridge.out_like(*args, **kwargs), [], []  # type: ignore[var-annotated]
        results = _literal(like, likes, strays, strays)
        if strays or results is None:
            raise DevctxError("out_like returned something that is not an array")
        outputs = [(y.shape, f"{y.dtype}") for y in likes]
    sizes = [size for shape, _ in outputs for size in shape]
    layout = "".join([f"({len(shape)}, '{dtype}'), " for shape, dtype in outputs])
    wanted = [i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
    call = f"({bridge.key!r}, {inputs}, {results}, [{layout}], {wanted}, {_VERSION})"
    # The compiler would merge two calls with the same arguments, but never two new tensors.
    unique = torch.empty(0, device="cpu")
    found = list(torch.ops.devctx.bridge(tensors, ints, floats, sizes, call, unique))
    return [_map(lambda y: None if y is None else found.pop(0), like)]


def _outline(call: str, specs: Any, ints: Any, floats: Any) -> Any:
    """The result's structure, its literal, and its arrays' shapes and dtypes, or else None."""
    started = _decode(call, ints, floats)
    try:
        outputs = started.predict([Spec(shape, x.removeprefix("torch.")) for shape, x in specs])
        like = started.pack([_TENSOR] * len(outputs))
        return _freeze(like), repr(like), tuple(map(tuple, outputs))
    except DevctxError:
        return None


def _freeze(tree: Any) -> Any:
    """As nested tuples, which are all that the compiler takes for a constant."""
    if tree is None or tree is _TENSOR:
        return tree
    if type(tree) not in (dict, list, tuple):
        raise DevctxError("a compiled bridge returns plain containers")
    items: Any = enumerate(tree)
    if type(tree) is dict:
        items = tree.items()
    return type(tree).__name__, tuple((key, _freeze(child)) for key, child in items)


def _thaw(frozen: Any) -> Any:
    """Undo `_freeze`."""
    if not isinstance(frozen, tuple):
        return frozen
    items = {key: _thaw(child) for key, child in frozen[1]}
    return {"dict": items, "list": list(items.values()), "tuple": tuple(items.values())}[frozen[0]]


def _private_apis_work() -> bool:
    """Their trials run here, where the compiler does not trace them."""
    return bool(forward_mode.levels() and eager.outside_transforms())


@wrapt.when_imported("torch._dynamo")  # type: ignore[untyped-decorator]
def _mark_constants(_: object) -> None:
    """Marking imports the compiler, which takes seconds, so it waits until somebody else has."""
    for function in (_member, _outline, _private_apis_work):
        globals()[function.__name__] = torch.compiler.assume_constant_result(function)


_parse = functools.lru_cache(1024)(ast.literal_eval)


def _decode(call: str, ints: Sequence[int], floats: Sequence[float]) -> Call:
    """Start the call that an operator's string describes."""
    key, inputs, results, *_ = _parse(call)
    if key not in bridges:
        raise DevctxError(
            f"this program calls a bridge to {key.partition('#')[0]} that does not exist. Before "
            "you load an exported program, make the same bridges in the same order."
        )
    _compiled.add(bridges[key])

    def fill(template: Any) -> Any:
        values = {_TENSOR: map(Slot, itertools.count()), _INT: iter(ints), _FLOAT: iter(floats)}

        def leaf(x: Any) -> Any:
            if x in values:
                return next(values[x])
            return _members.get(x, x)

        return _map(leaf, template)

    return bridges[key].start("torch", fill(inputs), fill(results))


def _specs(call: str, sizes: Sequence[int]) -> list[Spec]:
    """The outputs' shapes and dtypes. The string has their ranks, and ``sizes`` their sizes."""
    rest = iter(sizes)
    return [
        Spec(tuple(itertools.islice(rest, ndim)), dtype.removeprefix("torch."))
        for ndim, dtype in _parse(call)[3]
    ]


def _as_promised(tensor: Tensor) -> Tensor:
    """The compiler relies on a new tensor's strides and alignment."""
    fresh = tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
    if fresh and not tensor.storage_offset() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


@torch.library.custom_op("devctx::bridge", mutates_args=())  # type: ignore[untyped-decorator]
def _forward(
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    sizes: list[int],
    call: str,
    unique: Tensor,
) -> list[Tensor]:
    """The outputs and then a ticket, whose memory holds on to the callee's record."""
    wanted = _parse(call)[4]
    started, expected = _decode(call, ints, floats), _specs(call, sizes)
    outputs, record = started.forward(tensors, wanted, expected, repeated=_is_recomputed())
    ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
    ticket.untyped_storage().devctx_record = record
    return [*map(_as_promised, outputs), ticket]


def _is_recomputed() -> bool:
    """Whether a compiled backward pass is making the call, as it does for a checkpoint."""
    for frame, _ in traceback.walk_stack(None):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        is_torchs = module.startswith(("torch._functorch", "torch.utils.checkpoint"))
        if is_torchs and function in ("backward", "unpack_hook"):
            return True
    return False


def _forward_fake(tensors: Any, ints: Any, floats: Any, sizes: Any, call: str, unique: Any) -> Any:
    """Give the compiler the outputs' shapes. They are on the first device that is not the CPU."""
    first = next((x for x in tensors if not x.is_cpu), tensors[0])
    outputs = [first.new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in _specs(call, sizes)]
    return [*outputs, unique.new_empty(1, dtype=torch.uint8)]


@torch.library.custom_op("devctx::bridge_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _backward(
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    grads: list[Tensor],
    wanted: list[int],
    call: str,
    ticket: Tensor,
    given: list[bool],
) -> list[Tensor]:
    """The wanted gradients, from the record that the ticket holds."""
    record = getattr(ticket.untyped_storage(), "devctx_record", None)
    passes = [Pass(wanted, given)]
    found = _decode(call, ints, floats).backward([*tensors, *grads], passes, record)
    return [
        tensors[i].new_zeros(tensors[i].shape) if grad is None else _as_promised(grad)
        for i, grad in zip(wanted, found, strict=True)
    ]


def _backward_fake(tensors: Any, ints: Any, floats: Any, grads: Any, wanted: Any, *_: Any) -> Any:
    """Give the compiler the gradients' shapes, which are those of the wanted inputs."""
    return [tensors[i].new_empty(tensors[i].shape) for i in wanted]


def _given(call: str) -> list[bool]:
    """Return whether each output of a call can have a gradient."""
    return [differentiable(spec.dtype) for spec in _specs(call, ())]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    """Keep the ticket and the inputs for `_gradients`."""
    tensors, ctx.ints, ctx.floats, ctx.sizes, ctx.call, _ = inputs
    ctx.wanted = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.save_for_backward(output[-1], *tensors)
    if bridges[_parse(ctx.call)[0]].backward is None:  # Zero times an infinite slope would be NaN.
        ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grads: list[Any]) -> Any:
    """The forward operator's rule for autograd."""
    if torch.is_grad_enabled():
        raise unsupported("second-order gradients in compiled code")
    ticket, *tensors = ctx.saved_tensors
    given = [ok and x is not None for ok, x in zip(_given(ctx.call), grads, strict=False)]
    grads = list(itertools.compress(grads, given))
    found = _backward(tensors, ctx.ints, ctx.floats, grads, ctx.wanted, ctx.call, ticket, given)
    # torch takes an empty list for a list of tensors, and expects the same back.
    lists: list[Any] = [None if each else [] for each in (ctx.ints, ctx.floats, ctx.sizes)]
    return spread(found, ctx.wanted, len(tensors)), *lists, None, None


_forward.register_fake(_forward_fake)
_backward.register_fake(_backward_fake)
_forward.register_autograd(_gradients, setup_context=_save)
