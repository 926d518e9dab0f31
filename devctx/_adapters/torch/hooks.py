"""Deferral for torch.

Once torch has started CUDA, it can hold a current GPU that has no context, and its own calls then
get that right. So it is started and told as soon as the driver runs. The hooks cover the time
before that, and the calls that do not look at torch's own variable.

Every CUDA function of ``torch._C`` counts as a use of the block's GPU, unless `functions` has it.
Operators and factories are seen by the block's function mode, which calls `call` here.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import cuda
from ..._base.hooks import ALL
from ..._cuda.switch import local
from ...cuda import Hook
from . import default_device, functions

Function = Callable[..., Any]

_MOVES = frozenset({torch.Tensor.cuda, torch.Tensor.to, torch.Tensor.pin_memory})
_OPERATORS = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))

_NO_DEVICES = frozenset({torch.Tensor, int, float})
_HOST_OPERATOR = re.compile(r"profiler\.|aten\.(?!cuda|_?pin_memory)")
_GPU_NAME = re.compile(r"cuda(:\d+)?")
_knows, _starts = cuda.knows_gpu(), cuda.knows_gpu(starts=True)


def hooks() -> Iterator[Hook]:
    """Yield first the hooks that any pending switch needs, and then those for blocks only."""
    modes: Any = default_device.private_stack()
    modes.watch, modes.is_watching = call, lambda: local.switch.level == ALL
    # After a block, torch's guards would leave the driver, and so CuPy, on their own GPU.
    for cls in (torch.cuda.device, torch.cuda._DeviceGuard, torch.accelerator.device_index):
        yield from cuda.guard_hooks(cls, "idx")
    yield _if_there(torch._C, "_cuda_cudaCachingAllocator_enable", _before_caching_ends)
    for hook in _hooks_for_blocks():
        yield hook._replace(only_in_blocks=True)


def _hooks_for_blocks() -> Iterator[Hook]:
    """The hooks that torch does not need after a block, once it holds the pending GPU itself."""
    c = torch._C
    yield Hook(torch.cuda, "_lazy_init", _starts_once, reached_by=torch.cuda.init)
    yield Hook(torch.cuda, "_lazy_call", _unless_for_all_gpus)
    yield Hook(c, "_accelerator_getDeviceIndex", _starts_once)
    yield _if_there(c, functions.STREAM_GETTERS, _starts)
    yield _if_there(c, functions.DEVICE_SETTERS, cuda.sets_gpu(lambda index: index))
    yield _if_there(c, functions.STREAM_SETTERS, cuda.sets_gpu(_gpu_of_stream))
    yield _if_there(c, functions.NO_USE, _knows)
    for name, value in list(vars(c).items()):
        if name.startswith(functions.PREFIXES) and name not in functions.LEFT_ALONE:
            if callable(value) and not isinstance(value, type):
                yield Hook(c, name, _uses_in_a_block)
    yield _if_there(torch.Stream, "__enter__ __exit__", _unless_on_host)
    yield _if_there(torch.Stream, "is_capturing", _no_without_a_context)

    # These reach a GPU from C++, past both the function mode and torch's lazy start.
    for name in {"ScriptFunction", "ScriptMethod"} & {*vars(c)}:
        yield Hook(getattr(c, name), "__call__", _starts)
    if hasattr(torch.jit, "load"):
        yield Hook(torch.jit, "load", _starts)
        yield Hook(torch.jit, "trace trace_module", _uses_in_a_block)  # Their runs must be alike.
    yield Hook(c._nested, "nested_tensor", _like_a_factory)
    yield Hook(type(torch.cuda.FloatTensor), "__call__", _legacy_constructor)
    yield Hook(torch.cuda.Stream, "__new__", _before_new_stream)
    yield Hook(torch.cuda.CUDAGraph, "__new__", _uses_in_a_block)
    yield Hook(torch.cuda.MemPool, "__init__", _uses_in_a_block)
    yield Hook(torch.Stream, "__new__", _unless_for_the_host)
    if torch.distributed.is_available():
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


def _uses_in_a_block(original: Function) -> Function:
    """After a block, torch is as its own guard leaves it, and needs no more than that does."""
    using, knowing = cuda.uses_gpu(original), _knows(original)

    def hook(*args: Any, **kwargs: Any) -> Any:
        if cuda.in_block():
            return using(*args, **kwargs)
        return knowing(*args, **kwargs)

    return hook


def _starts_once(original: Function) -> Function:
    """For a function that does nothing more on a GPU once torch has started."""
    starting, knowing = _starts(original), _knows(original)

    def hook() -> Any:
        if torch.cuda.is_initialized():
            return knowing()
        return starting()

    return hook


def _unless_for_all_gpus(original: Function) -> Function:
    """A call that torch queues would read the current GPU only when torch starts."""
    starting = _starts(original)

    def hook(queued: Function, **options: Any) -> Any:
        if options.get("seed_all"):
            return original(queued, **options)
        return starting(queued, **options)

    return hook


def _if_it_names(word: str) -> Callable[[Function], Function]:
    """For a function that uses the GPU only if this word is in a string or device that it gets."""

    def wrap(original: Function) -> Function:
        using = _uses_in_a_block(original)

        def hook(*args: Any, **kwargs: Any) -> Any:
            for each in (*args, *kwargs.values()):
                if isinstance(each, (str, torch.device)) and word in str(each):
                    return using(*args, **kwargs)
            return original(*args, **kwargs)

        return hook

    return wrap


def _unless_on_host(original: Function) -> Function:
    """For a stream's ``with``, which changes the current GPU unless the stream is the host's."""
    setting = cuda.may_set_gpu(original)

    def hook(stream: Any, *args: Any) -> Any:
        if stream.device_index < 0:
            return original(stream, *args)
        return setting(stream, *args)

    return hook


def _before_caching_ends(original: Function) -> Function:
    """Only the caching allocator looks at torch's deferred GPU."""
    using = cuda.uses_gpu(original)

    def hook(enable: bool) -> Any:
        if enable:
            return original(enable)
        return using(enable)

    return hook


def _legacy_constructor(_: Function) -> Function:
    """For ``torch.cuda.FloatTensor`` and its kin, which share their metaclass with the host's."""
    using = _uses_in_a_block(type.__call__)

    def hook(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls.is_cuda:
            return using(cls, *args, **kwargs)
        return type.__call__(cls, *args, **kwargs)

    return hook


def _like_a_factory(original: Function) -> Function:
    """For a function with a ``device`` argument, which the function mode does not see."""
    return lambda *args, **kwargs: call(original, args, kwargs)


def _before_new_stream(original: Function) -> Function:
    """For ``torch.cuda.Stream``, which takes the current GPU unless it is given another."""

    def hook(cls: type, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_named = device is not None and (not isinstance(device, int) or device >= 0)
        if not is_named and "stream_id" not in kwargs:  # It reads the GPU before torch starts.
            cuda.settle()
        return original(cls, device, *args, **kwargs)

    return hook


def _unless_for_the_host(original: Function) -> Function:
    """The constructor of ``torch.Stream`` never starts CUDA."""
    starting = _starts(original)

    def hook(cls: type, *args: Any, **kwargs: Any) -> Any:
        if "cpu" in map(str, (*args[:1], kwargs.get("device"))):
            return original(cls, *args, **kwargs)
        return starting(cls, *args, **kwargs)

    return hook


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
    if index is not None and (index < 0 or index == pending):
        cuda.settle()
    elif index is not None and not cuda.has_context(index) and index < torch.cuda.device_count():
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
