"""Choosing the GPU for ``free``, so that jobs which ask at the same time get different ones.

A GPU's memory does not show a job that is yet to allocate. So each job holds a lock on a file that
is named for its GPU, in the temporary folder, where every user's processes can see it.
"""

from __future__ import annotations

import itertools
import os
import tempfile

from .._base.locks import FileLock


def claim(uuids: list[str]) -> tuple[int, FileLock | None]:
    """Return the position of the first GPU among those with the fewest claims, and a claim on it.

    A GPU's claims are numbered. Every GPU's first is tried before any GPU's second, so that jobs
    share GPUs evenly once there are more jobs than GPUs.
    """
    for number in itertools.count():
        for position, uuid in enumerate(uuids):
            path = os.path.join(tempfile.gettempdir(), f"devctx-{uuid}-{number}")
            try:
                lock = FileLock.try_to_take(path)
            except OSError:  # Nothing can be written there, so free memory alone has to do.
                return 0, None
            if lock:
                return position, lock
    raise AssertionError
