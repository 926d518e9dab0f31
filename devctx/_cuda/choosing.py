"""Which GPU is meant by a UUID, by ``local`` or by ``free``, and which ones ``auto`` may take."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
import uuid

from .._base.availability import runtime_of, unavailable
from .._base.errors import InvalidDeviceError, shorten
from .._base.locations import Location, gpu_at
from .._base.locks import FileLock
from .._base.registry import registry
from .._base.spelling import is_index
from .._base.undo import Undo
from . import driver, gpu_facts, nvml

#: NVIDIA's form, of which the start will do, or the bare one that torch prints.
_UUID = r"(gpu|mig)-[0-9a-f]{4}[0-9a-f-]*|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
#: A process's rank on its host. A launcher may run inside one that comes later in this list, and
#: its processes then inherit the outer one's rank.
_RANKS = (
    "LOCAL_RANK",  # torchrun, and others that imitate it
    "OMPI_COMM_WORLD_LOCAL_RANK",  # Open MPI
    "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_RANK",  # MVAPICH
    "PALS_LOCAL_RANKID",  # HPE Cray's PALS
    "FLUX_TASK_LOCAL_ID",  # Flux
    "SLURM_LOCALID",  # Slurm
)

_gpu = registry.gpu


def _uuids(*, may_start: bool = True) -> list[str]:
    """Return the visible GPUs' UUIDs, by index. If NVML cannot tell their order, the driver can."""
    if not driver.started():
        found = gpu_facts.uuids_in_cudas_order()
        if found is not None or not (may_start and driver.api()):
            return found or []
    raw = [driver.call("cuDeviceGetUuid", index).bytes for index in range(driver.count())]
    return [f"GPU-{uuid.UUID(bytes=each)}" for each in raw]


def by_uuid(text: str) -> Location | None:
    """Return the GPU that has this UUID, or None if the text does not look like one."""
    if not re.fullmatch(_UUID, text):
        return None
    uuids, wanted = _uuids(), "gpu-" + re.sub("gpu-|mig-", "", text)
    found = [index for index, uuid in enumerate(uuids) if uuid.lower().startswith(wanted)]
    if len(found) != 1:
        raise InvalidDeviceError(
            f"{shorten(text)} is the UUID of {len(found) or 'none'} of the visible "
            f"GPUs, which are: {', '.join(uuids) or 'none'}. See CUDA_VISIBLE_DEVICES."
        )
    return gpu_at(found[0])


def willing() -> list[int]:
    """Return the GPUs that are not known to refuse a context. It does not start the driver."""
    refusing = {i for i, uuid in enumerate(_uuids(may_start=False)) if gpu_facts.refuses(uuid)}
    refusing |= driver.refused
    return [i for i in range(_gpu.count() or 0) if i not in refusing or _gpu.is_initialized(i)]


def local() -> Location:
    """Return the GPU of this process's rank, which is then noted as the process's own."""
    given = [name for name in _RANKS if name in os.environ]
    if not given:
        raise unavailable("local", f"none of {', '.join(_RANKS)} is set by a launcher")
    text = os.environ[given[0]].strip()
    if not is_index(text):
        raise unavailable("local", f"{given[0]} is {shorten(text)}, which is not a rank")
    index, visible = int(text), runtime_of("cuda").count() or 0
    # A scheduler that binds GPUs to a task shows it those alone, and numbers them from 0.
    # torchrun's processes share one task's GPUs, so for them a rank beyond those is a mistake.
    is_scheduled = given != ["LOCAL_RANK"] and "TORCHELASTIC_RUN_ID" not in os.environ
    is_bound = "CUDA_VISIBLE_DEVICES" in os.environ or (visible == 1 and "SLURM_LOCALID" in given)
    if visible and is_scheduled and is_bound:
        index %= visible
    if index < visible:
        _gpu.assign(index)
    return gpu_at(index)


def claim_free() -> tuple[Location, Undo | None]:
    """Return the GPU for ``free``, and what gives up the claim that keeps other jobs off it.

    A GPU's memory does not show a job that is yet to allocate. So each job holds a lock on a file
    that is named for its GPU, in the temporary folder, where every user's processes can see it.
    Every GPU's first file is tried before any GPU's second, so that jobs share GPUs evenly.
    """
    if not (visible := runtime_of("cuda").count()):
        raise unavailable("free", f"{_gpu.why_missing(0)} (auto takes the CPU in that case)")
    if visible == 1:
        return gpu_at(0), None
    uuids = _uuids() if nvml.visible() else []
    free = {index: gpu_facts.free_memory(uuids[index]) for index in willing() if uuids}
    if not any(free.values()):
        raise unavailable("free", "NVML knows of no GPU that has free memory and takes a context")
    freest_first = sorted(free, key=lambda index: -free[index])
    for number in itertools.count():
        for index in freest_first:
            try:
                name = f"devctx-{uuids[index]}-{number}"
                if lock := FileLock.try_to_take(os.path.join(tempfile.gettempdir(), name)):
                    return gpu_at(index), lock.give_up
            except OSError:  # Nothing can be written there, so free memory alone has to do.
                return gpu_at(freest_first[0]), None
    raise AssertionError
