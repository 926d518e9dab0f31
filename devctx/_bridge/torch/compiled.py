"""A bridged call under ``torch.compile``: one custom operator, forward and backward.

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
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import wrapt
from torch import Tensor

from ..._adapters.torch import forward_mode
from ..._base.errors import DevctxError
from ..._base.registry import registry
from .. import arguments, keys, reruns, shapes
from ..call import Call, callee_of
from ..interface import Spec, differentiable, is_called_from, spread, unsupported
from ..ops import Op
from . import eager

#: What stands for a leaf in a frozen structure. The operator takes a list of each, but the last.
_TENSOR, _INT, _FLOAT, _OTHER = b"tensor", b"int", b"float", b"other"
Leaves = dict[bytes, list[Any]]
#: Part of each call, so that torch's cache on disk gives no graph for other operators' schemas.
_VERSION = 4
_members: dict[bytes, enum.Enum] = {}


class _Described(NamedTuple):
    """What an operator's string holds."""

    key: str
    #: The frozen structures of ``(args, kwargs)`` and of the result.
    inputs: Any
    results: Any = None
    #: The rank and the dtype of each output.
    layout: Any = ()
    wanted: Any = ()
    version: int = _VERSION
    has_gradient_mode: bool = False
    #: For each backward pass that leads to this call, which outputs it was given cotangents of.
    passes: Any = ()


def tracing() -> bool:
    """Whether ``torch.compile``, ``torch.export`` or ``make_fx`` is recording this thread."""
    if torch.compiler.is_dynamo_compiling():
        return True
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def _take_apart(tree: Any) -> tuple[Any, Leaves]:
    """Return the structure as nested tuples, which the compiler takes for a constant."""
    leaves: Leaves = {_TENSOR: [], _INT: [], _FLOAT: [], _OTHER: []}
    return _freeze(tree, leaves), leaves


def _freeze(tree: Any, leaves: Leaves) -> Any:
    if tree is None or type(tree) in (bool, str):
        return tree
    if isinstance(tree, enum.Enum):
        return _member(tree)
    if type(tree) is dict and all([type(key) in (str, int) for key in tree]):  # noqa: C419
        return "dict", tuple([(key, _freeze(x, leaves)) for key, x in tree.items()])
    if type(tree) in (list, tuple, torch.Size):
        return "list" if type(tree) is list else "tuple", tuple([_freeze(x, leaves) for x in tree])
    kind = _TENSOR if isinstance(tree, Tensor) else _OTHER
    if type(tree) in (int, torch.SymInt):
        kind = _INT
    if type(tree) in (float, torch.SymFloat):
        kind = _FLOAT
    leaves[kind].append(tree)
    return kind


def _member(member: enum.Enum) -> bytes:
    key = f"{type(member).__qualname__} {id(member)}".encode()
    _members[key] = member
    return key


def _thaw(frozen: Any, leaves: dict[bytes, Iterator[Any]]) -> Any:
    """Undo `_freeze`."""
    if isinstance(frozen, bytes):
        if frozen in leaves:
            return next(leaves[frozen])
        if frozen not in _members:
            raise DevctxError("a bridge's enum cannot be exported; pass its value.")
        return _members[frozen]
    if not isinstance(frozen, tuple):
        return frozen
    kind, items = frozen
    if kind == "dict":
        return {key: _thaw(x, leaves) for key, x in items}
    children = [_thaw(x, leaves) for x in items]
    return children if kind == "list" else tuple(children)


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
    inputs, leaves = _take_apart((args, kwargs))
    tensors, ints, floats, others = leaves.values()
    if others or not tensors or (bridge.is_linear and len(tensors) > 1):
        return None
    if bridge.framework == "torch" and not bridge.is_by_hand:
        return [bridge.fn(*args, **kwargs)]
    if bridge.out_like is None:  # The graph then holds for these sizes and numbers only.
        guard_scalar = torch.fx.experimental.symbolic_shapes.guard_scalar  # The compiler loads it.
        ints, floats = [guard_scalar(x) for x in ints], [guard_scalar(x) for x in floats]
        specs = [(tuple([guard_scalar(n) for n in x.shape]), f"{x.dtype}") for x in tensors]
        outline = _outline(bridge.key, inputs, specs, ints, floats)
    else:
        outline = _structure_of(bridge.out_like(*args, **kwargs))
    if outline is None:
        return None
    results, specs = outline
    layout, sizes = _layout(specs)
    mode = torch.is_grad_enabled()
    wanted = [i for i, x in enumerate(tensors) if x.requires_grad and mode]
    call = _describe(bridge.key, inputs, results, layout, wanted, _VERSION, mode)
    # The compiler would merge two calls with the same arguments, but never two new tensors.
    outputs = torch.ops.devctx.bridge(
        tensors, ints, floats, sizes, call, torch.empty(0, device="cpu")
    )
    return [_thaw(results, {_TENSOR: iter(outputs)})]


def _layout(specs: Any) -> tuple[list[tuple[int, str]], list[int]]:
    """Return the ranks and dtypes, which are constants, and the sizes, which may be symbols."""
    return [(len(shape), dtype) for shape, dtype in specs], [n for shape, _ in specs for n in shape]


def _describe(key: str, *rest: Any) -> str:
    """Write the fields of a `_Described` as a literal."""
    return repr((keys.for_export(key) if torch.compiler.is_exporting() else key, *rest))


def _structure_of(result: Any) -> Any:
    """Return a result's frozen structure, and the shape and the dtype of each of its tensors."""
    frozen, leaves = _take_apart(result)
    if leaves[_INT] or leaves[_FLOAT] or leaves[_OTHER]:
        raise DevctxError("out_like returned something that is not an array")
    return frozen, tuple([(tuple(y.shape), f"{y.dtype}") for y in leaves[_TENSOR]])


def _outline(key: str, inputs: Any, specs: Any, ints: Any, floats: Any) -> Any:
    """`_structure_of` the result, from a run without data, or else None."""
    abstract = [*itertools.starmap(_abstract, specs)]
    try:
        call = _start(_Described(key, inputs), abstract, ints, floats)
        outputs = itertools.starmap(_abstract, shapes.predict(call, abstract))
        return _structure_of(call.results.pack([*outputs]))
    except DevctxError:
        return None


def _abstract(shape: Sequence[int], dtype: str) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="meta")


def _private_apis_work() -> bool:
    """Their trials run here, where the compiler does not trace them."""
    return bool(forward_mode.levels() and eager.outside_transforms())


@wrapt.when_imported("torch._dynamo")  # type: ignore[untyped-decorator]
def _mark_constants(_: object) -> None:
    """Marking imports the compiler, which takes seconds, so it waits until somebody else has."""
    for function in (_member, _describe, _outline, _private_apis_work):
        globals()[function.__name__] = torch.compiler.assume_constant_result(function)


@functools.lru_cache(1024)
def _parse(call: str) -> _Described:
    described = _Described(*ast.literal_eval(call))
    if described.version != _VERSION:
        raise DevctxError("this program has a bridge from another devctx. Export it again.")
    return described


def _start(
    described: _Described, tensors: Sequence[Tensor], ints: Sequence[int], floats: Sequence[float]
) -> Call:
    """Begin the call that an operator's string describes."""
    bridge = keys.find(described.key)
    given = _thaw(
        described.inputs, {_TENSOR: iter(tensors), _INT: iter(ints), _FLOAT: iter(floats)}
    )
    _, _, _, args, kwargs = arguments.take_apart(callee_of(bridge.framework), *given)
    call = Call(bridge, registry.framework("torch"), args, kwargs, ())
    call.is_compiled = True
    if described.results:  # Any array will do to set the result's structure.
        result = _thaw(described.results, {_TENSOR: itertools.repeat(tensors[0])})
        call.results.unpack(result, call.caller)
    return call


def _specs(described: _Described, sizes: Sequence[int]) -> list[Spec]:
    """Undo `_layout`."""
    rest = iter(sizes)
    return [
        Spec(tuple(itertools.islice(rest, ndim)), dtype.removeprefix("torch."))
        for ndim, dtype in described.layout
    ]


def _as_promised(tensor: Tensor) -> Tensor:
    """The compiler relies on a new tensor's strides and alignment."""
    fresh = tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
    if fresh and not tensor.storage_offset() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


@torch.library.custom_op("devctx::bridge", mutates_args=())  # type: ignore[untyped-decorator]
def _run(
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
    sizes: list[int],
    call: str,
    ticket: Tensor,
) -> list[Tensor]:
    """The results and then a ticket, whose memory holds on to the callee's graph.

    A saved-tensor hook that has copied a ticket has lost the graph.
    """
    described = _parse(call)
    op, expected = Op(_start(described, tensors, ints, floats)), _specs(described, sizes)
    graph = getattr(ticket.untyped_storage(), "devctx_graph", None)
    if described.passes:
        trains = op.may_have_parameters and (not graph or graph.parameters) and eager.is_training()
        for given in described.passes:
            op = op.vjp(described.wanted, given, expected[0], bool(trains))
        results, graph = reruns.derivative(op, tensors, graph, lambda: None), None
        for n, spec in enumerate(expected):
            if results[n] is None:
                results[n] = _zeros(described, tensors, n, spec)
    else:
        with torch.set_grad_enabled(described.has_gradient_mode):  # As in `eager.Job`.
            results, graph = _forward(op, tensors, described)
        op.call.results.check(expected, results)
    ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
    ticket.untyped_storage().devctx_graph = graph
    return [*map(_as_promised, results), ticket]


def _forward(op: Op, tensors: list[Tensor], described: _Described) -> reruns.Result:
    wanted, trainable = described.wanted, described.has_gradient_mode and op.may_have_parameters
    if is_called_from("backward", "torch._functorch"):  # As it is for a checkpoint.
        outputs, graph = reruns.again(op, tensors, None, wanted, trainable)
    else:
        outputs, graph = reruns.forward(op, tensors, wanted, trainable)
    if graph and graph.parameters and not wanted:
        raise op.call.error(
            "it has trainable parameters of its own, and compiled code makes no backward pass for "
            "them unless an argument needs a gradient. Leave out_like out, freeze them, or call it "
            "under torch.no_grad()"
        )
    return outputs, graph


def _zeros(described: _Described, tensors: Sequence[Tensor], number: int, spec: Spec) -> Any:
    """Return zeros for one of the results. A cotangent is on the device of its input."""
    if described.passes:
        tensors = [tensors[described.wanted[number]]]
    return eager.zeros_beside(tensors)(spec)


@_run.register_fake  # type: ignore[untyped-decorator]
def _fake(tensors: Any, ints: Any, floats: Any, sizes: Any, call: str, ticket: Any) -> Any:
    """Give the compiler the results' shapes."""
    described = _parse(call)
    results = [_zeros(described, tensors, *each) for each in enumerate(_specs(described, sizes))]
    return [*results, ticket.new_empty(1, dtype=torch.uint8)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    """Keep the ticket and the residuals for `_gradients`."""
    tensors, ctx.ints, ctx.floats, ctx.sizes, call, _ = inputs
    wanted = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.described, ctx.specs = _parse(call)._replace(wanted=wanted), [*map(Spec.of, tensors)]
    bridge = keys.find(ctx.described.key)
    ctx.save_for_backward(output[-1], *([] if bridge.is_linear else tensors))
    if not bridge.is_by_hand:  # Zero times an infinite slope would be NaN.
        ctx.set_materialize_grads(False)


def _gradients(ctx: Any, cotangents: list[Any]) -> Any:
    """The operator's rule for autograd, which is the same operator with one more pass."""
    described, (ticket, *residuals) = ctx.described, ctx.saved_tensors
    if residuals and torch.is_grad_enabled():
        raise unsupported("second-order gradients in compiled code")
    both = zip(described.layout, cotangents, strict=False)
    given = [differentiable(dtype) and x is not None for (_, dtype), x in both]
    layout, sizes = _layout([ctx.specs[i] for i in described.wanted])
    call = repr(tuple(described._replace(layout=layout, passes=(*described.passes, given))))
    tensors = [*residuals, *itertools.compress(cotangents, given)]
    *found, _ = _run(tensors, ctx.ints, ctx.floats, sizes, call, ticket)
    # torch takes an empty list for a list of tensors, and expects the same back.
    lists: list[Any] = [None if each else [] for each in (ctx.ints, ctx.floats, ctx.sizes)]
    return spread(found, described.wanted, len(ctx.specs)), *lists, None, None


_run.register_autograd(_gradients, setup_context=_save)
