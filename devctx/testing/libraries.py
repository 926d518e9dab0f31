"""The checks of what a CUDA library's adapter declares."""

from __future__ import annotations

from typing import Any

from .._base.availability import locate
from .._base.library import Library
from .._base.registry import registry
from .._blocks.device import devices
from .._blocks.sharing import stream
from .._cuda.libraries import cuda_libraries
from .assertions import NotTried, expect


def check_its_hooks_fit(library: Library) -> None:
    """Its hooks have to be such as can be installed."""
    reason = cuda_libraries.broken.get(library.name)
    expect(reason is None, str(reason))
    if library.name in cuda_libraries.unhooked:
        raise NotTried("it has no hooks")


def check_it_joins_a_shared_stream(library: Library) -> None:
    """It has to be on the shared stream for the length of a block."""
    if not registry.gpu.shares_streams(library):
        raise NotTried("it has no use_stream")
    adapter: Any = library._on_gpus()
    with devices("cuda")[-1] as gpu:
        where = locate(gpu)
        before = adapter.stream(where)
        with stream() as shared:
            expect(adapter.stream(where).handle == shared.handle, "it did not join")
        expect(adapter.stream(where).handle == before.handle, "it did not go back")
