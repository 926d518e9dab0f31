"""torch: recognising, exporting and importing tensors.

A view never holds the user's tensor, but a new *alias* of its storage. ``.data =`` and ``set_``
give a tensor another storage, and would otherwise free the memory under the view. torch's ``numpy``
once had that fault: https://github.com/pytorch/pytorch/issues/51849
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..._base.buffer import HOST, Buffer, dtype_name
from ..._base.capabilities import Branch, Indices, RandomState
from ..._base.errors import CopyNeeded, ExchangeError
from ..._base.framework import Framework
from ..._base.library import Library
from ..._base.loading import loading, part
from ..._base.locations import ANY, CPU, Location, Stream, gpu_at
from ..._base.registry import registry
from ..._base.runtime import Runtime
from ..._base.undo import undoing
from . import dynamo, forward_mode, shared_memory, shortcuts, storages

if TYPE_CHECKING:
    from ..._base.settings import State
    from ..._base.sparse import SparseFormats


class Adapter(Framework):
    """torch as a framework. Each other module here has one capability, and is loaded for it."""

    api_version = 1
    name = module = "torch"
    kinds = {kind: kind for kind in ("cpu", "cuda", "meta", "mps", "xpu")}
    follows = ("cuda",)
    _resizable = _checks_imports = True

    _note_shared = staticmethod(storages.fix_on_host)
    _downloader = staticmethod(shortcuts.downloader)
    _call_on = staticmethod(shortcuts.past_the_modes)
    exporter = staticmethod(shortcuts.exporter)
    importer = staticmethod(shortcuts.importer)
    copier = staticmethod(shortcuts.copier)
    keep_eager = staticmethod(dynamo.keep_eager)

    @functools.cache  # noqa: B019
    def _on_gpus(self) -> Library:
        with loading:
            from .gpu import Gpu

        return Gpu()

    def lacks(self, kind: str) -> str | None:
        if kind == "cuda":
            return self._on_gpus().lacks(kind)
        if kind in ("mps", "xpu") and not getattr(torch, kind).device_count():
            return f"torch {torch.__version__} is a build without {kind}"
        return None

    def stream(self, where: Location) -> Stream | None:
        if where.kind != "cuda":
            return None
        return self._on_gpus().stream(where)

    def meter_memory(self, where: Location) -> Callable[[], int]:
        return part("_adapters.torch.memory").meter_memory(where)  # type: ignore[no-any-return]

    def flatten_node(self, node: object) -> Branch | None:
        return part("_adapters.torch.containers").flatten_node(node)  # type: ignore[no-any-return]

    def index_children(self, node: tuple[Any, ...]) -> Indices | None:
        """As in ``PackedSequence.to``, the batch sizes stay on the host, and only data is cast."""
        if isinstance(node, torch.nn.utils.rnn.PackedSequence):
            return Indices(self.name, {1: CPU, 2: None, 3: None})
        return None

    def module_arrays(self, node: object) -> dict[str, Any] | None:
        return part("_adapters.torch.containers").module_arrays(node)  # type: ignore[no-any-return]

    def _moves_itself(self, node: object) -> bool:
        """A module's ``to`` moves its parameters in place, which an optimiser relies on."""
        return callable(getattr(node, "to", None)) and not isinstance(node, torch.nn.Module)

    def _watch_memory(self, arrays: list[Any]) -> Callable[[], bool]:
        return part("_adapters.torch.containers").watch_memory(arrays)  # type: ignore[no-any-return]

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def locate(self, array: Any) -> Location:
        """The two common cases are answered without making a ``torch.device``, which is slow."""
        if array.is_cuda:
            return gpu_at(array.get_device())
        if array.is_cpu:
            return CPU
        device = array.device
        return Location(self._kind_of(device.type), device.index or 0)

    def is_sparse(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.layout in _SPARSE

    def sparse(self) -> SparseFormats:
        return part("_adapters.torch.sparse").TorchSparse(self.locate)  # type: ignore[no-any-return]

    def _view_key(self, array: Any) -> Hashable:
        try:
            if array.is_quantized or not (address := array.data_ptr()):
                return None
            lazy = array.is_conj(), array.is_neg()
            return address, array.device, array.shape, array.stride(), array.dtype, lazy
        except RuntimeError:  # It is sparse or nested, or has no memory of its own.
            return None

    def native(self, where: Location) -> Any:
        name = self.kinds[where.kind]
        if name in ("cpu", "meta"):
            return torch.device(name)
        return torch.device(name, where.index)

    def parse(self, device: object) -> Location | None:
        if not isinstance(device, torch.device):
            return None
        return Location(self._kind_of(device.type), ANY if device.index is None else device.index)

    def runtimes(self) -> Iterator[Runtime]:
        return part("_adapters.torch.runtime").runtimes()  # type: ignore[no-any-return]

    def guard(self, where: Location) -> State:
        return part("_adapters.torch.default_device").state(self.native(where))  # type: ignore[no-any-return]

    def current(self) -> Location | None:
        """A default device without an index means the current one of its kind."""
        where = self.parse(part("_adapters.torch.default_device").current())
        assert where is not None
        if where.index != ANY:
            return where
        if where.kind == "cuda":
            return Location("cuda", registry.gpu.current())
        return Location(where.kind, 0)

    def requires_grad(self, array: Any) -> bool:
        return bool(array.requires_grad or forward_mode.has_tangent(array))

    def _is_recording(self, array: Any) -> bool:
        return bool(torch.is_grad_enabled() or forward_mode.has_tangent(array))

    def detach(self, array: Any) -> Any:
        """A tensor may carry a tangent without requiring gradients, and that has to go too."""
        if array.requires_grad or forward_mode.may_be_on():
            return array.detach()
        return array

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Describe the tensor by its attributes, on the host and on NVIDIA's GPUs.

        torch's DLPack is used only on other devices. On a device, ``resize_`` is first kept from
        freeing the memory. On the host, ``share_memory_`` is.
        """
        tensor = _ordinary(array)
        # As NumPy was once given wrong values: https://github.com/pytorch/pytorch/issues/59945
        if tensor.is_conj() or tensor.is_neg():
            raise CopyNeeded("it is a lazy view, whose values are not the ones in memory")
        if not tensor.data_ptr() and tensor.numel():
            if tensor.untyped_storage().nbytes():
                raise CopyNeeded("it is autograd's stand-in for zeros, which has no memory")
            raise ExchangeError("this tensor's storage has been freed.")
        if tensor.is_cpu:
            shared_memory.install_hooks()
            shared_memory.note_view(tensor)
        else:
            tensor._devctx_hold = storages.Hold(tensor.untyped_storage())
            if not tensor.is_cuda or torch.version.hip:
                buffer = super().export(tensor, consumer)
                buffer.readonly = False
                return buffer
        size = tensor.itemsize
        return Buffer(
            tensor.data_ptr(),
            tuple(tensor.shape),
            tuple([step * size for step in tensor.stride()]),
            dtype_name(tensor.dtype),
            owner=tensor,
            device=HOST if tensor.is_cpu else (2, tensor.get_device()),
        )

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """The layout is checked first, since torch aborts on some that it cannot take."""
        dtype = self._dtype_in(torch, buffer.dtype)
        buffer.require()
        if not buffer.size:
            return torch.empty(buffer.shape, dtype=dtype, device=self.native(where))
        if not buffer.dtype.startswith("float8"):
            return torch.from_dlpack(buffer.capsule())
        # torch has had these types for longer than it has read them from DLPack.
        bits = copy.copy(buffer)
        bits.dtype = "uint8"
        return torch.from_dlpack(bits.capsule()).view(dtype)

    def copy(self, array: Any, where: Location) -> Any:
        """Copies that involve a GPU go through `copies.copy`, which touches no other."""
        device = self.native(where)
        if array.is_meta and device.type != "meta":
            raise ExchangeError("a meta tensor has no data to copy.")
        if array.is_cuda or device.type == "cuda":
            return part("_adapters.torch.copies").copy(array, device)
        return array.to(device, copy=True)

    def _normalize(self, array: Any) -> Any:
        return array.detach().clone(memory_format=torch.contiguous_format)

    def start_upload(self, buffer: Buffer, where: Location) -> Any:
        """torch's own ``non_blocking`` copy, on its current stream."""
        source = buffer.producer
        if not isinstance(source, torch.Tensor):  # If it is, its gradient is kept.
            source = self.wrap(buffer.compact_on_host(), CPU)
        return source.to(self.native(where), non_blocking=True)

    def can_cast(self, old: str, new: str, where: Location) -> bool:
        return hasattr(torch, old) and hasattr(torch, new)

    def _inherit(self, cast: Any, array: Any) -> Any:
        """torch's own cast gives the subclass and the graph, and then gets NumPy's values."""
        if type(array) is torch.Tensor and not self.requires_grad(array):
            return cast
        result = array.to(cast.dtype)
        result.detach().copy_(cast)
        return result

    def cast_array(self, array: Any, dtype: str) -> Any:
        try:
            return array.to(getattr(torch, dtype))
        except (AttributeError, NotImplementedError):  # It lacks the dtype, or the kernel.
            return None

    def _protect(self, array: Any) -> Any:
        """Unlike `copy`, a clone lets a sparse gradient through, such as an embedding's."""
        return array.clone()

    def random_state(self, where: Location) -> RandomState:
        """The CPU's generator counts on a GPU too, since a function may draw on the host."""
        generators = [torch.default_generator]
        if where.kind == "cuda" and torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[where.index])
        states = [each.get_state() for each in generators]
        key = b"".join(state.numpy().tobytes() for state in states)
        return RandomState(key, lambda: list(map(torch.Generator.set_state, generators, states)))

    def download(self, array: Any) -> Buffer:
        return super().download(_ordinary(array).resolve_conj().resolve_neg())

    def empty_cache(self) -> None:
        for module in (torch.cuda, torch.xpu):
            module.empty_cache()
        if torch.cuda.is_initialized() and (in_use := registry.gpu.in_use()):
            # Older releases have no public way to free pinned memory.
            with undoing(registry.gpu.visit(in_use[0])):
                (
                    getattr(torch.accelerator, "empty_host_cache", None)
                    or torch._C._host_emptyCache
                )()
        if not self.lacks("mps"):
            torch.mps.empty_cache()


_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}


def _ordinary(tensor: Any) -> Any:
    """A base-class alias, which keeps the memory whatever later happens to ``tensor``."""
    problem, plain = None, type(tensor) is torch.Tensor
    if tensor.is_meta:
        problem = "a meta tensor has no data"
    elif tensor.is_nested:
        problem = "a nested tensor is ragged; pad it with torch.nested.to_padded_tensor()"
    elif tensor.layout != torch.strided:
        problem = f"this tensor is sparse or opaque ({tensor.layout}); call to_dense() first"
    elif tensor.is_quantized:
        problem = "a quantized tensor would lose its scale; call dequantize() first"
    elif not plain and isinstance(tensor, torch.masked.MaskedTensor):
        problem = "a masked tensor would lose its mask; call to_tensor(value) first"
    elif not plain and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"a {type(tensor).__name__} decides its own values; make it a plain tensor first"
    else:
        try:
            tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            problem = "this tensor has no memory of its own, as inside a torch.func transform"
    if problem:
        raise ExchangeError(f"{problem}.")
    if not plain:
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor.detach()
