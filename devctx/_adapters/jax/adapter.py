"""JAX: recognising, exporting and importing arrays.

Three things set JAX apart. Its arrays are immutable, and it reads them later, so it must not be
given memory that can change. It ignores the current GPU, and yet changes it. And any operation is
staged while a function is being traced, so devctx's own run under ``ensure_compile_time_eval``.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy

from ..._base import cuda_library
from ..._base.buffer import Buffer, host_buffer
from ..._base.capabilities import Branch, Indices
from ..._base.errors import CopyNeeded, DeviceUnavailableError, ExchangeError
from ..._base.framework import Framework
from ..._base.locations import ANY, CPU, Location, Stream
from ..._base.registry import registry
from ..._base.settings import State
from .. import builds
from ..numpy import dtypes
from . import default_device, gpu, start

WIDE = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_HOST_MEMORY = ("pinned_host", "unpinned_host")
# On the CPU, XLA copies memory that is less aligned: https://github.com/jax-ml/jax/issues/29810
_ALIGNMENT = 64
# Earlier releases take a transposed buffer for a C-ordered one. Nor can they be told not to copy,
# which came with https://github.com/jax-ml/jax/pull/29963.
_READS_LAYOUTS = jax.__version_info__ >= (0, 8, 1)


class Adapter(Framework, cuda_library.Library):
    """JAX as a framework and as a CUDA library."""

    api_version = 1
    name = module = "jax"
    kinds = {"cpu": "cpu", "cuda": "gpu", "mps": "METAL", "xpu": "sycl"}
    incidental = keeps_readonly = immutable = _checks_imports = True
    _makes_copies = False  # Its copy would read the source later, or have the host wait.
    # JAX pays no heed to the current GPU, and leaves the last one that it used current.
    follows, leaves_context = (), True
    has_started = staticmethod(default_device.started)

    def __init__(self) -> None:
        self.native = functools.cache(self.native)  # type: ignore[method-assign]
        self._place_of = functools.lru_cache(64)(self._place_of)  # type: ignore[method-assign]

    def owns(self, cls: type) -> bool:
        return issubclass(cls, (jax.Array, jax.core.Tracer))

    def locate(self, array: Any) -> Location:
        """Raise for an array that has no memory, since every hand-over asks this first."""
        if isinstance(array, jax.core.Tracer):
            raise ExchangeError(
                "this JAX array is being traced, by jit, grad or vmap, and has no memory. "
                "Call other frameworks from there through devctx.bridge."
            )
        if array.is_deleted():
            raise ExchangeError("this JAX array has been deleted or donated.")
        return self._place_of(array.sharding)

    def _place_of(self, sharding: Any) -> Location:
        """An array that is sharded or replicated over several devices gets the index `ANY`."""
        first, *others = sharding.device_set
        where = self.parse(first)
        assert where is not None
        if where.kind == "cuda" and sharding.memory_kind in _HOST_MEMORY:
            return CPU
        if not others:
            return where
        return where._replace(index=ANY)

    def native(self, where: Location) -> Any:
        """Find a device by its hardware's id, since JAX may not see all. This starts JAX."""
        if reason := self.lacks(where.kind):
            raise DeviceUnavailableError(f"{where.kind} is unavailable: {reason}.")
        found = _devices(self.kinds[where.kind])
        for device in found:
            if self.parse(device) == where:
                return device
        hint = ""
        if where.kind == "cpu":
            hint = " The option jax_num_cpu_devices adds more."
        elif jax.config.read("jax_cuda_visible_devices") != "all":
            hint = (
                " That is set by jax_cuda_visible_devices, by naming 'local', or in a worker. "
                "JAX_CUDA_VISIBLE_DEVICES=all shows it every GPU."
            )
        raise DeviceUnavailableError(
            f"{where.kind}:{where.index} is unavailable: JAX has only {found}.{hint}"
        )

    def parse(self, device: object) -> Location | None:
        if not isinstance(device, jax.Device):
            return None
        return Location(self._kind_of(device.platform), device.local_hardware_id or 0)

    def lacks(self, kind: str) -> str | None:
        """Go by the installed plug-ins and JAX's options, since asking JAX would start it."""
        built, platforms = builds.jax(), jax.config.jax_platforms
        if kind == "cpu" and platforms and "cpu" not in platforms.split(","):
            return "jax is kept off the CPU by JAX_PLATFORMS"
        if kind == "cpu" or kind not in Adapter.kinds or built is None:
            return None
        if kind not in built.kinds:
            return f"jax {built.version} is a CPU-only build, with no plug-in for {kind}"
        if platforms == "cpu":
            return "jax is kept to the CPU by JAX_PLATFORMS"
        if kind != "cuda":
            return None
        return registry.gpu.cannot_run(self.name, built.kinds[kind])

    def prepare_start(self, others: list[cuda_library.Library], gpu: int | None) -> None:
        """Keep JAX from taking most of the memory, or every GPU, if it is yet to start."""
        if not default_device.is_known_to_have_started() and _has_cuda_plugin():
            is_shared = any(each.name in ("torch", "cupy") for each in others)
            start.restrain(is_shared, gpu)

    def problems(self) -> list[str]:
        if not default_device.is_known_to_have_started():
            return []
        return start.problems()

    def guard(self, where: Location) -> State:
        if _has_cuda_plugin():  # That runtime calls `prepare_start`, also for a block on the CPU.
            registry.runtime("cuda")
        return default_device.state(where, self.kinds[where.kind], self.native)

    def current(self) -> Location | None:
        """Read the default device without starting JAX. It may be only a name."""
        value = jax.config.jax_default_device
        if value is None:
            if self.lacks("cuda"):
                return CPU
            return Location("cuda", 0)
        if isinstance(value, str):
            return getattr(value, "where", Location(self._kind_of(value), 0))
        return self.parse(value)

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Mark the memory read-only, which JAX's capsule does not say."""
        _refuse_keys(array)
        if consumer and not consumer.handle and _has_cuda_plugin():
            consumer = consumer._replace(handle=1)  # JAX is slow to say that its GPU is NVIDIA's.
        buffer = super().export(array, consumer)
        buffer.readonly = True
        return buffer

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """XLA takes only dense memory that is aligned as its own is, and would copy any other."""
        dtype, device = self._dtype(buffer), self.native(where)
        if not buffer.size:
            return _put(numpy.empty(buffer.shape, dtype), device)
        buffer.require(dense=True, alignment=_ALIGNMENT if where.kind == "cpu" else 256)
        if not (_READS_LAYOUTS or buffer.c_ordered):
            raise CopyNeeded(f"JAX {jax.__version__} would misread a transposed array")
        buffer.device = buffer.device[0], where.index  # That is how JAX takes a virtual CPU too.
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(buffer)

    def _dtype(self, buffer: Buffer) -> Any:
        """The buffer's dtype, or an error if JAX lacks it or would narrow it."""
        if buffer.dtype in WIDE and not jax.config.jax_enable_x64:
            raise ExchangeError(
                f"JAX would narrow {buffer.dtype} to {WIDE[buffer.dtype]}. Turn on "
                f"jax_enable_x64, or cast with dtype={{{buffer.dtype!r}: {WIDE[buffer.dtype]!r}}}."
            )
        return self._dtype_in(jax.numpy, buffer.dtype)

    def copy(self, array: Any, where: Location) -> Any:
        """``device_put`` alone may share the memory, so a real copy is made where it would."""
        is_apart = len(array.devices()) > 1 or array.sharding.memory_kind == _HOST_MEMORY[0]
        if where.index != ANY and is_apart:
            return _put(numpy.array(array), self.native(where))
        with jax.ensure_compile_time_eval():
            if where.index == ANY:
                moved = array
            else:
                moved = jax.device_put(array, self.native(where))
            # Between CPU devices nothing moves.
            origin = self.locate(array)
            if origin == where or origin.kind == where.kind == "cpu":
                moved = moved.copy()
            # The source may be another framework's to change, as soon as this returns.
            return moved.block_until_ready()

    # No upload or download goes by way of JAX's CPU backend, which may be turned off.

    def upload(self, buffer: Buffer, where: Location) -> Any:
        return _put(buffer.compact_on_host().raw().view(self._dtype(buffer)), self.native(where))

    def start_upload(self, buffer: Buffer, where: Location) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.device_put(buffer.raw().view(self._dtype(buffer)), self.native(where))

    def can_cast(self, old: str, new: str, where: Location) -> bool:
        """x64 may be turned off. And on the CPU, XLA flushes subnormal numbers to zero.

        See https://github.com/openxla/xla/pull/35740.
        """
        is_known = all(hasattr(jax.numpy, each) and each not in WIDE for each in (old, new))
        return is_known and where.kind != "cpu"

    def _inherit(self, cast: Any, array: Any) -> Any:
        """Spread a cast over the devices that its source was on."""
        if len(array.devices()) > 1:
            return _put(cast, array.sharding)
        return cast

    def cast_array(self, array: Any, dtype: str) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.block_until_ready(array.astype(dtype))

    def flatten_node(self, node: object) -> Branch | None:
        """Open one level of a registered pytree. JAX has a function only for all the levels."""
        if jax.tree_util.all_leaves([node]):
            return None
        # JAX asks first of the node itself, and all that it asks of later counts as a leaf.
        below_the_top = itertools.count()
        pairs, shape = jax.tree_util.tree_flatten_with_path(node, lambda _: next(below_the_top) > 0)
        keys, attributes = Branch.keys_of([path[0] for path, _ in pairs])
        children, indices = [child for _, child in pairs], None
        sparse = sys.modules.get("jax.experimental.sparse")
        if sparse and isinstance(node, sparse.JAXSparse):  # The values come first.
            indices = Indices(self.name, dict.fromkeys(range(1, len(children))), is_bound=True)
        return Branch(children, shape.unflatten, keys, attributes, indices)

    def download(self, array: Any) -> Buffer:
        """Make a copy of the host's copy, since JAX keeps that one and it is read-only."""
        _refuse_keys(array)
        return host_buffer(numpy.array(array))

    def stream(self, where: Location) -> Stream | None:
        """Return the stream of XLA's kernels. On ROCm, only the one for imports is known."""
        if where.kind != "cuda":
            return None
        device = self.native(where)
        if "rocm" in device.client.platform_version:
            return Stream(where.index, device.get_stream_for_external_ready_events())
        return Stream(where.index, gpu.compute_stream(device))

    def _copy_narrow(self, array: Any, source: Any, where: Location) -> Any:
        if type(array) is numpy.ndarray and dtypes.is_narrow(array.dtype):
            return _put(array.copy(), self.native(where))
        return None

    def narrowed(self) -> Mapping[str, str]:
        if jax.config.jax_enable_x64:
            return {}
        return {"int64": "int32", "uint64": "uint32"}

    def why_narrowed(self) -> str:
        return "use jax_enable_x64"

    def meter_memory(self, where: Location) -> Callable[[], int | None]:
        """XLA's peak cannot be reset, so it tells only if a call raises it."""

        def statistics() -> dict[str, int]:
            if not default_device.started():
                return {}
            for device in jax.local_devices():
                if self.parse(device) == where:
                    return device.memory_stats() or {}
            return {}

        before = statistics()

        def read() -> int | None:
            after = statistics()
            if after.get("num_allocs", 0) == before.get("num_allocs", 0):
                return 0
            if after["peak_bytes_in_use"] > before.get("peak_bytes_in_use", 0):
                return after["peak_bytes_in_use"] - before.get("bytes_in_use", 0)
            return None

        return read

    def synchronize(self, where: Location) -> None:
        """JAX has no wait for a device, so this waits for each array that is alive there."""
        if not default_device.started():
            return
        for array in jax.live_arrays(self.kinds[where.kind]):
            if array.is_deleted():
                continue
            if where.kind == "cpu" or where in map(self.parse, array.devices()):
                array.block_until_ready()
        if where.kind == "cpu":
            # Work whose result has been dropped is not among those. A CPU runs its work in order.
            for device in jax.local_devices(backend="cpu"):
                with jax.ensure_compile_time_eval():
                    _no_work(device)().block_until_ready()


def _has_cuda_plugin() -> bool:
    built = builds.jax()
    return built is not None and "cuda" in built.kinds


def _devices(platform: str) -> Any:
    """If this starts JAX on the GPUs, the one that was current stays so."""
    with registry.gpu.called_back() if _has_cuda_plugin() else contextlib.nullcontext():
        found = jax.local_devices(backend=platform)
    default_device.note_start()
    return found


@functools.cache
def _no_work(device: Any) -> Any:
    """A compiled program that takes no time. It is compiled ahead, so that no trace takes it in."""
    x = _put(numpy.zeros(1, "int32"), device)
    with ThreadPoolExecutor(1) as thread:  # A new thread is in no trace or mesh.
        program = thread.submit(lambda: jax.jit(lambda x: x + 1).lower(x).compile()).result()
    return functools.partial(program, x)


def _refuse_keys(array: Any) -> None:
    """Raise for a typed key, whose dtype is JAX's own and none of NumPy's."""
    if not isinstance(array.dtype, numpy.dtype):
        raise ExchangeError("a JAX key has no plain dtype; hand over jax.random.key_data(key).")


def _put(host: Any, device: Any) -> Any:
    """A copy of a NumPy array on a device, made now even while JAX is tracing."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(host, device).block_until_ready()
