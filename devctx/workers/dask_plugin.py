"""`DaskPlugin`."""

from __future__ import annotations

from typing import Any

from distributed import WorkerPlugin

from .._base import availability
from .._base.availability import locate
from .._blocks.device import device_at
from . import seats


class DaskPlugin(WorkerPlugin):  # type: ignore[misc]
    """Gives each worker on a host the next device, for its tasks. It creates no context.

    A worker that is restarted gets the device that it had.

    Args:
        devices: The devices to take in turn. By default each host's visible GPUs, or else its CPU.

    Example:
        >>> from distributed import Client
        >>> with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        ...     _ = client.register_plugin(devctx.workers.DaskPlugin("meta"))
        ...     client.submit(devctx.current_device).result()
        devctx.device('meta')
    """

    name = "devctx"

    def __init__(self, devices: seats.Choice = None) -> None:
        self.devices, self.row = seats.named(devices), seats.Seats()

    def setup(self, worker: Any) -> None:
        """Take a seat, and have the worker's executors run each task in a block of its device."""
        seat, devices = self.row.take(), self.devices or seats.visible()
        availability.check(where := locate(devices[seat.number % len(devices)]))
        _held[worker.address] = seat
        if worker.nanny:  # It has a process of its own.
            seats.assign(where)
        for executor in _own_executors(worker):
            executor.submit = _submitting_on(device_at(where), executor.submit)

    def teardown(self, worker: Any) -> None:
        """Give the executors their own ``submit`` back, and the seat up."""
        if seat := _held.pop(worker.address, None):
            for executor in _own_executors(worker):
                vars(executor).pop("submit", None)
            seat.lock.give_up()


#: By the worker's address. A plug-in has to stay fit to be pickled, so it cannot hold its seat.
_held: dict[str, seats.Seat] = {}


def _own_executors(worker: Any) -> list[Any]:
    """Return the thread pools that run a worker's tasks.

    The one called offload is left out. It serves the whole process, for Dask itself.
    """
    executors = {id(each): each for name, each in worker.executors.items() if name != "offload"}
    return [each for each in executors.values() if "Thread" in type(each).__name__]


def _submitting_on(device: Any, submit: Any) -> Any:
    """Wrap an executor's ``submit``. Its threads may be running already, so none can be set up."""

    def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with device:
            return function(*args, **kwargs)

    return lambda function, /, *args, **kwargs: submit(run, function, *args, **kwargs)
