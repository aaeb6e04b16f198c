"""This process's place in a launch, as the launcher's environment variables give it."""

import os
import re

PLAYED_RANKS = "TRAINER_PLUGINS_PLAYED_RANKS"  # the counts on one machine and on all
REAL_RANKS = "TRAINER_PLUGINS_REAL_RANKS"
RANKS_PER_MACHINE = "TRAINER_PLUGINS_RANKS_PER_MACHINE"  # so many can see the same GPUs
SLURM_SIZES = "TRAINER_PLUGINS_SLURM_SIZES"  # the real count of nodes, and of tasks on each
MARK = "TRAINER_PLUGINS_RUN"  # in each process under `check` or `align`: the run's folder
REHEARSAL = "TRAINER_PLUGINS_REHEARSAL"


def is_rehearsal() -> bool:
    """Whether this process runs under `check`."""
    return REHEARSAL in os.environ


def rank() -> int:
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))  # Lightning sets no RANK


def local_rank() -> int | None:
    """The rank on this machine, or None if no launcher started the process."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def real_ranks() -> int:
    """Returns the ranks that the job asks for. `check` may have started fewer."""
    return int(os.environ.get(REAL_RANKS, launched_ranks()))


def plays_all_ranks() -> bool:
    """Whether this one process stands for all ranks, as in the full-size run of `check --gpu`."""
    return PLAYED_RANKS in os.environ and "LOCAL_RANK" in os.environ


def own_ranks() -> list[int]:
    """The ranks that a finding made here is tagged with: none in a job of one process."""
    return [rank()] if launched_ranks() > 1 else []


def has_lost_a_peer(error: BaseException) -> bool:
    """Whether `error` is gloo's or NCCL's word that another rank has gone."""
    text = f"{error} {error.__context__}"
    return isinstance(error, RuntimeError) and bool(re.search("by peer|Broken pipe", text))
