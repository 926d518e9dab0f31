"""Keeping ``share_memory_`` from freeing memory that another framework has a view of.

It moves a storage into shared memory in place, and frees the old block. torch does the same to any
tensor that is sent to another process. So the views of a storage have a *keeper* in common, and a
hook gives the old block to that. It is then freed with the last of the views.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from ..._base.errors import ExchangeError
from ..._base.hooks import Hook, lasting
from ..._base.private import confirm, private_api

#: The moves of torch's two sharing strategies, each with whether it shares by a descriptor.
_MOVES = {"_share_fd_cpu_": True, "_share_filename_cpu_": False}


def note_view(alias: Any) -> None:
    """Give a keeper to the tensor that a view on the host holds. It has to be devctx's own."""
    alias._devctx_keeper = vars(alias.untyped_storage()).setdefault("_devctx_keeper", set())


@cache
def install_hooks() -> None:
    """Hook the moves into shared memory for good. A storage without such views is left to torch."""
    for name, by_descriptor in _MOVES.items():
        if hasattr(torch.UntypedStorage, name):
            wrap = partial(_keep_the_old_block, by_descriptor)
            lasting.add([Hook(torch.UntypedStorage, name, wrap)])


def _keep_the_old_block(by_descriptor: bool, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a move, so that it frees a copy of the block, and the views get the block itself."""

    def hook(storage: Any, *args: Any, **kwargs: Any) -> Any:
        if storage.is_shared() and _has_a_descriptor(storage) == by_descriptor:
            return original(storage, *args, **kwargs)  # It stays where it is.
        # Once the storage has let go of the keeper, it lives only if a view does.
        keeper = weakref.ref(vars(storage).pop("_devctx_keeper", set()))()
        if keeper is not None:
            if (swap := _swap_blocks()) is None:
                storage._devctx_keeper = keeper
                raise ExchangeError(
                    "moving this tensor into shared memory would free what another framework has "
                    "a view of. Share a clone of it, or hand it over with copy=True."
                )
            holder = storage.clone()
            keeper.add(holder)
            swap(holder, storage)
        return original(storage, *args, **kwargs)

    return hook


def _has_a_descriptor(storage: Any) -> bool:
    """Tell the two sorts of shared storage apart. Each strategy moves one of the other's sort."""
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return False
    return True


@private_api(
    "torch's exchange of two storages' memory",
    fallback="share_memory_ raises for a tensor that another framework has a view of",
)
def _swap_blocks() -> Callable[[Any, Any], object]:
    """Return the function that exchanges the memory of two storages. torch 2.8 has none."""
    swap = torch.UntypedStorage._swap_data_ptr_
    first, second = (torch.UntypedStorage(1, device="cpu") for _ in range(2))
    before = first.data_ptr(), second.data_ptr()
    swap(first, second)
    confirm((second.data_ptr(), first.data_ptr()) == before, "it does not exchange them")
    return swap  # type: ignore[no-any-return]
