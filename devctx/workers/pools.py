"""`initializer`, for the pools of the standard library."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial

from .._base import availability
from .._base.availability import locate
from .._blocks.device import Device, set_device
from . import seats

_local = threading.local()


def initializer(devices: seats.Choice = None) -> Callable[..., None]:
    """A pool's ``initializer=``, which gives each worker the next device. It creates no context.

    It can be pickled, and serves as a ``DataLoader``'s ``worker_init_fn`` too. A worker
    that replaces another gets that one's device.

    Args:
        devices: The devices to take in turn. By default the visible GPUs, or else the CPU.

    Example:
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with ThreadPoolExecutor(initializer=devctx.workers.initializer(["meta"])) as pool:
        ...     pool.submit(devctx.current_device).result()
        devctx.device('meta')
    """
    chosen = seats.named(devices) or seats.visible()
    for each in chosen:  # Some pools would start failing workers without end.
        availability.check(locate(each))
    return partial(_initialize, seats.Seats(), chosen, os.getpid())


def _initialize(row: seats.Seats, devices: list[Device], maker: int, *_: object) -> None:
    """Take a seat for as long as this thread lives, and set its device.

    ``maker`` is the process that made the initializer. In any other, the main thread is a worker
    that has the process to itself.
    """
    _local.seat = seat = row.take()
    chosen = set_device(devices[seat.number % len(devices)])
    if threading.current_thread() is threading.main_thread() and os.getpid() != maker:
        seats.assign(locate(chosen))
