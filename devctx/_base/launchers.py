"""The GPU for ``local``, from the variables that launchers and schedulers set."""

from __future__ import annotations

import os

from .errors import shorten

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


def local_gpu(visible: int) -> int:
    """Return the index of this rank's GPU, given how many are visible.

    Raises `ValueError`, with a clause that says why, if no launcher has given a rank.
    """
    given = [name for name in _RANKS if name in os.environ]
    if not given:
        raise ValueError(f"none of {', '.join(_RANKS)} is set by a launcher")
    text = os.environ[given[0]].strip()
    if not (text.isascii() and text.isdigit() and len(text) < 7):
        raise ValueError(f"{given[0]} is {shorten(text)}, which is not a rank")
    # A scheduler that binds GPUs to a task shows it those alone, and numbers them from 0.
    # torchrun's processes share one task's GPUs, so for them a rank beyond those is a mistake.
    is_scheduled = given != ["LOCAL_RANK"] and "TORCHELASTIC_RUN_ID" not in os.environ
    is_bound = "CUDA_VISIBLE_DEVICES" in os.environ or (visible == 1 and "SLURM_LOCALID" in given)
    if visible and is_scheduled and is_bound:
        return int(text) % visible
    return int(text)
