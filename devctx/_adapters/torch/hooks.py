"""Deferral for torch.

Once torch has started CUDA, it can hold a current GPU that has no context, and its own calls then
get that right. So it is started and told as soon as the driver runs. The hooks cover the time
before that, and the calls that do not look at torch's own variable.

Every CUDA function of ``torch._C`` counts as a use of the block's GPU, unless `functions` has it.
Operators and factories are seen by the block's function mode, which calls `call` here.
"""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import cuda
from ..._base.hooks import ALL
from ..._base.loading import loading
from ..._cuda.switch import local
from ..._cuda.wrappers import is_in_a_block, only_if
from ...cuda import Hook
from . import default_device, functions

Function = Callable[..., Any]

_MOVES = frozenset({torch.Tensor.cuda, torch.Tensor.to, torch.Tensor.pin_memory})
_OPERATORS = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))

_NO_DEVICES = frozenset({torch.Tensor, int, float})
_HOST_OPERATOR = re.compile(r"profiler\.|aten\.(?!cuda|_?pin_memory)")
_GPU_NAME = re.compile(r"cuda(:\d+)?")
_knows, _starts = cuda.knows_gpu(), cuda.knows_gpu(starts=True)
#: After a block, torch is as its own guard leaves it, and needs no more than that does.
_uses_in_a_block = only_if(is_in_a_block, cuda.uses_gpu, _knows)


def hooks() -> Iterator[Hook]:
    """Yield first the hooks that any pending switch needs, and then those for blocks only."""
    modes: Any = default_device.private_stack()
    modes.watch, modes.is_watching = call, lambda: local.switch.level == ALL
    # After a block, torch's guards would leave the driver, and so CuPy, on their own GPU.
    for cls in (torch.cuda.device, torch.cuda._DeviceGuard, torch.accelerator.device_index):
        yield from cuda.guard_hooks(cls, "idx")
    # Only the caching allocator looks at torch's deferred GPU.
    before_caching_ends = only_if(operator.not_, cuda.uses_gpu)
    yield _if_there(torch._C, "_cuda_cudaCachingAllocator_enable", before_caching_ends)
    for hook in _hooks_for_blocks():
        yield hook._replace(only_in_blocks=True)


def _hooks_for_blocks() -> Iterator[Hook]:
    """The hooks that torch does not need after a block, once it holds the pending GPU itself."""
    c = torch._C
    starts_once = only_if(torch.cuda.is_initialized, _knows, _starts)
    yield Hook(torch.cuda, "_lazy_init", starts_once, reached_by=torch.cuda.init)
    yield Hook(torch.cuda, "_lazy_call", only_if(_is_for_one_gpu, _starts))
    yield Hook(c, "_accelerator_getDeviceIndex", starts_once)
    yield _if_there(c, functions.STREAM_GETTERS, _starts)
    yield _if_there(c, functions.DEVICE_SETTERS, cuda.sets_gpu(lambda index: index))
    yield _if_there(c, functions.STREAM_SETTERS, cuda.sets_gpu(_gpu_of_stream))
    yield _if_there(c, functions.NO_USE, _knows)
    for name, value in list(vars(c).items()):
        if name.startswith(functions.PREFIXES) and name not in functions.LEFT_ALONE:
            if callable(value) and not isinstance(value, type):
                yield Hook(c, name, _uses_in_a_block)
    yield _if_there(torch.Stream, "__enter__ __exit__", only_if(_is_on_a_gpu, cuda.may_set_gpu))
    yield _if_there(torch.Stream, "is_capturing", _no_without_a_context)

    # These reach a GPU from C++, past both the function mode and torch's lazy start.
    for name in {"ScriptFunction", "ScriptMethod"} & {*vars(c)}:
        yield Hook(getattr(c, name), "__call__", _starts)
    if hasattr(torch.jit, "load"):
        yield Hook(torch.jit, "load", _starts)
        yield Hook(torch.jit, "trace trace_module", _uses_in_a_block)  # Their runs must be alike.
    yield Hook(c._nested, "nested_tensor", _like_a_factory)
    yield Hook(type(torch.cuda.FloatTensor), "__call__", _legacy_constructor)
    yield Hook(torch.cuda.Stream, "__new__", only_if(_names_no_gpu, cuda.uses_gpu))
    yield Hook(torch.cuda.CUDAGraph, "__new__", _uses_in_a_block)
    yield Hook(torch.cuda.MemPool, "__init__", _uses_in_a_block)
    yield Hook(torch.Stream, "__new__", only_if(_is_not_for_the_host, _starts))
    if torch.distributed.is_available():
        with loading:
            from torch.distributed.device_mesh import DeviceMesh

        # A mesh picks a GPU itself if torch has not started CUDA, and NCCL takes the current one.
        yield Hook(DeviceMesh, "__init__", _if_it_names("cuda"))
        yield Hook(torch.distributed, "init_process_group", _if_it_names("nccl"))
        yield Hook(torch.distributed.ProcessGroup, "barrier", _starts)

    # These visit their own GPU, which must not be taken for work that got past the hooks.
    for cls in (torch.Stream, torch.Event, c._CudaStreamBase, c._CudaEventBase, c._CUDAGraph):
        methods = [name for name, value in vars(cls).items() if inspect.ismethoddescriptor(value)]
        public = [name for name in methods if not name.startswith(("_", "from_", "reset"))]
        yield Hook(cls, " ".join(public), _starts)
    yield Hook(c.StorageBase, "copy_ fill_ resize_ _write_file _set_from_file", _knows)
    yield Hook(torch.UntypedStorage, "__new__", _like_a_factory)
    yield Hook(torch.cuda, "mem_get_info", _knows)


def _if_there(owner: Any, names: str, wrap: Callable[[Function], Function]) -> Hook:
    """For what only some releases have."""
    return Hook(owner, " ".join(name for name in names.split() if hasattr(owner, name)), wrap)


def _no_without_a_context(original: Function) -> Function:
    """``torch.compile`` asks if the current GPU is capturing, which would give it a context."""
    knowing = _knows(original)

    def hook(stream: Any) -> Any:
        return stream.device_index != cuda.pending_gpu() and knowing(stream)

    return hook


def _gpu_of_stream(stream: Any = None, device_index: Any = None, **_: object) -> Any:
    """Return the GPU that a setter of streams is given, in either of its two signatures."""
    return stream.device_index if device_index is None else device_index


def _is_for_one_gpu(queued: Function, **options: Any) -> bool:
    """Such a call that torch queues would read the current GPU only when torch starts."""
    return not options.get("seed_all")


def _is_on_a_gpu(stream: Any, *_: object) -> bool:
    """The ``with`` of such a stream changes the current GPU."""
    return stream.device_index >= 0  # type: ignore[no-any-return]


def _names_no_gpu(cls: type, device: Any = None, *_: object, **options: Any) -> bool:
    """``torch.cuda.Stream`` then reads the current one, before torch starts."""
    is_named = device is not None and (not isinstance(device, int) or device >= 0)
    return not is_named and "stream_id" not in options


def _is_not_for_the_host(cls: type, device: Any = None, *_: object, **__: object) -> bool:
    """The constructor of ``torch.Stream`` never starts CUDA."""
    return str(device) != "cpu"


def _if_it_names(word: str) -> Callable[[Function], Function]:
    """For a function that uses the GPU only if this word is in a string or device that it gets."""

    def names_it(*args: Any, **kwargs: Any) -> bool:
        given = *args, *kwargs.values()
        return any(isinstance(each, (str, torch.device)) and word in str(each) for each in given)

    return only_if(names_it, _uses_in_a_block)


def _legacy_constructor(_: Function) -> Function:
    """For ``torch.cuda.FloatTensor`` and its kin, which share their metaclass with the host's."""
    return only_if(lambda cls, *_, **__: cls.is_cuda, _uses_in_a_block)(type.__call__)


def _like_a_factory(original: Function) -> Function:
    """For a function with a ``device`` argument, which the function mode does not see."""
    return lambda *args, **kwargs: call(original, args, kwargs)


def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call that the function mode has seen, once any GPU that it names has its context."""
    switch = local.switch
    if switch.wanted is None:
        return func(*args, **kwargs)
    index = None
    if kwargs or func in _MOVES or type(func) in _OPERATORS or {*map(type, args)} - _NO_DEVICES:
        index = _gpu_named(func, args, kwargs)
    # A call that names no GPU works on its tensors' own, and before torch's start they have none.
    if index is None and (switch.is_held or not torch.cuda.is_initialized()):
        return func(*args, **kwargs)
    if (pending := cuda.pending_gpu()) is None:
        return func(*args, **kwargs)
    if index is not None:
        if index < 0 or index == pending:
            cuda.settle()
        elif not cuda.has_context(index) and index < torch.cuda.device_count():
            with cuda.on_gpu(index):
                pass
    return _knowing(func, args, kwargs)


_knowing = _knows(lambda func, args, kwargs: func(*args, **kwargs))


def _gpu_named(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """The GPU that a call is about to allocate on, -1 for the current one, or None."""
    is_operator = isinstance(func, _OPERATORS)
    if func is torch.Tensor.pin_memory or kwargs.get("pin_memory"):
        return -1
    # An extension's operator could do anything, and torch does not yet know of the GPU.
    if is_operator and not torch.cuda.is_initialized() and not _HOST_OPERATOR.match(str(func)):
        return -1
    given = kwargs.get("device")
    if "device" not in kwargs and func in _MOVES and len(args) > 1:
        given = args[1]
    if type(given) is int:
        return given
    if func is torch.device:  # It names a GPU, and allocates nothing.
        return None
    for each in (given, *args):
        if isinstance(each, str) and _GPU_NAME.fullmatch(each):
            each = torch.device(each)
        if isinstance(each, torch.device) and each.type == "cuda":
            if each.index is None:
                return -1
            return int(each.index)
    if func is torch.Tensor.cuda or (is_operator and "pin_memory" in str(func)):
        return -1
    return None
