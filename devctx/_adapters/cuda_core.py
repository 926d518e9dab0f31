"""cuda.core. All its work begins with a `Device`, which is the current GPU's unless it is named."""

from __future__ import annotations

from .. import cuda
from .._base.loading import loading
from .._base.private import require_private_apis


class Adapter(cuda.Library):
    """cuda.core as a library without arrays. Its hooks are all that it needs."""

    api_version = 1
    name, module = "cuda_core", "cuda.core"

    def hooks(self) -> list[cuda.Hook]:
        require_private_apis()
        with loading:
            from cuda.core._device import Device  # cuda.core itself may not have it yet.

        return [
            cuda.Hook(
                Device, "__new__", cuda.sets_gpu(_unless_named), reached_by=lambda: Device(0)
            ),
            cuda.Hook(Device, "set_current", cuda.sets_gpu(lambda self, ctx=None: self.device_id)),
        ]


def _unless_named(cls: type, device_id: object = None) -> int | None:
    """Without an id, it uses the current GPU. With one it leaves that alone, which -1 says."""
    return None if device_id is None else -1
