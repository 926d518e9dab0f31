"""Paddle: recognising, exporting and importing tensors.

Paddle has one current place for the whole process, and runs a device's kernels there, wherever
their inputs are. So devctx's own operations *visit* the array's place.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import paddle

from ..._base import cuda_library
from ..._base.buffer import Buffer, dtype_name
from ..._base.capabilities import RandomState
from ..._base.errors import DeviceUnavailableError, ExchangeError, warn
from ..._base.framework import Framework
from ..._base.locations import CPU, Location, Stream
from ..._base.registry import registry
from ..._base.runtime import Runtime
from ..._base.undo import Step, undoing
from . import host, place
from .runtime import runtimes

_HOST_ONLY = not (paddle.is_compiled_with_cuda() or runtimes())
#: The dtypes that can have gradients. Paddle lacks kernels for some of the others.
_CASTS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class Adapter(Framework, cuda_library.Library):
    """Paddle as a framework, and as a CUDA library without hooks."""

    api_version = 1
    name = module = "paddle"
    kinds = {"cpu": "cpu", "cuda": "gpu", "xpu": "xpu", "ipu": "ipu"}
    incidental = leaves_context = _checks_imports = True

    def owns(self, cls: type) -> bool:
        return issubclass(cls, paddle.Tensor)

    def locate(self, array: Any) -> Location:
        if _HOST_ONLY:
            return CPU
        return self.parse(array.place) or CPU

    def native(self, where: Location) -> Any:
        if reason := self.lacks(where.kind):  # Paddle would end the process.
            raise DeviceUnavailableError(f"{where.kind} is unavailable: {reason}.")
        return place.make(self.kinds[where.kind], where.index)

    def parse(self, device: object) -> Location | None:
        if (found := place.read(device)) is None:
            return None
        name, index = found
        return Location(self._kind_of(name), index)

    def lacks(self, kind: str) -> str | None:
        if kind in ("cuda", "xpu", "ipu") and not getattr(paddle, f"is_compiled_with_{kind}")():
            return f"paddle {paddle.__version__} is a CPU-only build, without {kind}"
        return None

    def runtimes(self) -> list[Runtime]:
        return runtimes()

    def guard(self, where: Location) -> Step:
        """With only the CPU there is no place to set, but static mode still gets its warning."""
        if _HOST_ONLY:
            return place.check_mode
        return place.step(self.native(where))

    def current(self) -> Location | None:
        return self.parse(place.current())

    def requires_grad(self, array: Any) -> bool:
        return not array.stop_gradient

    def _is_recording(self, array: Any) -> bool:
        return bool(paddle.is_grad_enabled())

    def detach(self, array: Any) -> Any:
        return array.detach()

    def random_state(self, where: Location) -> RandomState:
        state = paddle.get_rng_state()
        return RandomState(pickle.dumps(state), lambda: paddle.set_rng_state(state))

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Refuse a tensor that has no plain memory, before Paddle's own export sees it."""
        if array.is_dist() or not array.is_dense():
            raise ExchangeError(
                "this Paddle tensor is sparse or distributed; make it dense and local first, "
                "with to_dense() or paddle.distributed.unshard_dtensor()."
            )
        if not array.data_ptr() and array.size:
            raise ExchangeError("this Paddle tensor has no data yet, or no longer has.")
        if consumer is None:
            buffer = Buffer.from_dlpack(array)
        else:  # Paddle records its event on the current place's stream, wherever the tensor is.
            buffer = self._run(super().export, array, consumer)
        buffer.readonly = False
        return buffer

    def _view_key(self, array: Any) -> Hashable:
        if not (array.is_dense() and (address := array.data_ptr())):
            return None
        return address, str(array.place), tuple(array.shape), tuple(array.strides), array.dtype

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """On the host, DLPack is avoided. `host` says why."""
        if not paddle.in_dynamic_mode():  # It would make a node of a program, which has no data.
            raise ExchangeError("Paddle is in static graph mode; call paddle.disable_static().")
        self._dtype_in(paddle, buffer.dtype)
        buffer.require()
        if where.kind == "cpu":
            return host.from_buffer(buffer)
        return paddle.from_dlpack(buffer.capsule())

    def copy(self, array: Any, where: Location) -> Any:
        origin = self.locate(array)
        if origin.kind == where.kind == "cpu" and array.is_dense():
            # Paddle has no kernel for some dtypes, and its clone may keep the strides.
            if array.stop_gradient and not (array.is_contiguous() and self._is_float(array)):
                return self.wrap(self.export(array, None).copy_on_host(), where)
        if origin == where or origin.kind == where.kind == "cpu":
            return self._run(paddle.Tensor.clone, array)
        if not array.is_contiguous():
            array = self._run(paddle.Tensor.contiguous, array)
        # A copy between places runs no kernel, so neither has to be current.
        if origin.kind != "cuda":
            return array.to(self.native(where), blocking=True)
        if where.kind == "cpu":  # When memory is short on a GPU, Tensor.to clears its source.
            return array.cpu()
        return array.cuda(where.index)

    def can_cast(self, old: str, new: str, where: Location) -> bool:
        return old in _CASTS and new in _CASTS

    def _inherit(self, cast: Any, array: Any) -> Any:
        """Paddle's own cast gives the graph, and then gets NumPy's values written over its own."""
        if array.stop_gradient or (result := self.cast_array(array, self.dtype_of(cast))) is None:
            return super()._inherit(cast, array)
        result.detach().copy_(cast, True)
        return result

    def cast_array(self, array: Any, dtype: str) -> Any:
        """Decline the dtypes for which Paddle may have no kernel."""
        if dtype in _CASTS and self._is_float(array):
            return self._run(paddle.Tensor.astype, array, dtype)
        return None

    def _is_float(self, array: Any) -> bool:
        return dtype_name(array.dtype) in _CASTS

    def _run(self, kernel: Callable[..., Any], array: Any, *others: Any) -> Any:
        """Run an operation in the array's own place."""
        if (where := self.locate(array)) == CPU:
            return kernel(array, *others)
        with place.visiting(self.native(where)):
            return kernel(array, *others)

    def stream(self, where: Location) -> Stream | None:
        if where.kind != "cuda":
            return None
        stream = paddle.device.current_stream(self.native(where))
        return Stream(where.index, stream.stream_base.raw_stream, stream)

    def empty_cache(self) -> None:
        """Paddle can empty only the caches of all its GPUs together, and that visits each."""
        if self.lacks("cuda") or not (used := registry.gpu.in_use()):
            return
        named = os.environ.get("FLAGS_selected_gpus")  # noqa: SIM112
        if named:
            selected = set(map(int, named.split(",")))
        else:
            selected = set(range(paddle.device.cuda.device_count()))
        if selected <= set(used):
            with undoing(registry.gpu.visit(used[0])):
                paddle.device.cuda.empty_cache()
        elif any(map(paddle.device.cuda.memory_reserved, used)):
            warn(
                "Paddle's cache is kept, since emptying it would give every GPU a context. "
                "Set FLAGS_selected_gpus to those in use before Paddle is imported."
            )
