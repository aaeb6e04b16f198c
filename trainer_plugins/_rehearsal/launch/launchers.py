"""Makes any launcher that ends in torchrun start a few ranks, on this machine alone."""

import functools
import logging
import multiprocessing
import os
import sys
import uuid
from typing import Any

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.notes import detail, note
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import (
    PLAYED_RANKS,
    RANKS_PER_MACHINE,
    REAL_RANKS,
    SLURM_SIZES,
    plays_all_ranks,
)
from trainer_plugins._core.stand_ins import StandIn, install

from ..failures import Cause, Failure, JobError
from .processes import OUR_ROLE

MAX_RANKS = 4  # each takes about a gigabyte


def is_torchrun() -> bool:
    words = sys.orig_argv[1:3]
    return any(word.endswith(("torchrun", "torch.distributed.run")) for word in words)


def keep_launches_local(patches: Patches, ranks: int | None, devices: int, *, as_one: bool) -> None:
    """`ranks` replaces the launcher's own count. Without it, a large one is cut to `devices`.

    With `as_one`, only rank 0 starts, and it is told of them all.
    """
    if plays_all_ranks():
        os.environ["LOCAL_WORLD_SIZE"], os.environ["WORLD_SIZE"] = os.environ[PLAYED_RANKS].split()
    launch = functools.partial(_launch, ranks, devices, as_one)
    stand_ins = [StandIn("torch.distributed.launcher.api:launch_agent", launch)]
    for package in ("lightning.fabric", "lightning_fabric") if SLURM_SIZES in os.environ else ():
        target = f"{package}.plugins.environments.slurm:SLURMEnvironment.validate_settings"
        stand_ins.append(StandIn(target, _validate_as_written, is_optional=True))
    if os.environ.get("ROLE_NAME") == OUR_ROLE:
        stand_ins.append(StandIn("torch.distributed:init_process_group", _refuse_in_a_child))
    if is_torchrun():  # for --nproc-per-node gpu
        for module in ("torch:cuda", "torch:accelerator"):
            stand_ins.append(StandIn(f"{module}.is_available", lambda _: True))
            stand_ins.append(StandIn(f"{module}.device_count", lambda _: devices))
        stand_ins.append(StandIn("torch:accelerator.current_accelerator", _as_cuda))
        logging.disable()
    install(patches, stand_ins)


def _refuse_in_a_child(form_a_group: Function, *args: object, **kwargs: object) -> object:
    """Each copy of a script that spawns its ranks would wait for a store that nobody serves."""
    if multiprocessing.parent_process() and os.environ.get("ROLE_NAME") == OUR_ROLE:
        message = (
            "the script starts its own ranks, so it cannot be started once for each. Run check "
            "without --ranks; --devices N sets how many GPUs the script sees"
        )
        raise JobError(Failure(Cause.ENVIRONMENT, message))
    return form_a_group(*args, **kwargs)


def _validate_as_written(validate: Function, *args: object, **kwargs: object) -> None:
    """Lightning compares its settings with SLURM's, which we have cut down to one machine's."""
    nodes, tasks = os.environ[SLURM_SIZES].split()
    with Patches() as patches:
        patches.set_environment("SLURM_NNODES", nodes)
        patches.set_environment("SLURM_NTASKS_PER_NODE", tasks)
        validate(*args, **kwargs)


def _as_cuda(original: Function, *args: object, **kwargs: object) -> object:
    return sys.modules["torch"].device("cuda")


def _launch(
    ranks: int | None,
    devices: int,
    as_one: bool,
    original: Function,
    config: Any,
    entrypoint: object,
    *args: object,
    **kwargs: object,
) -> object:
    count = ranks or config.nproc_per_node
    as_one &= not callable(entrypoint)  # A forked rank has been set up as a single process.
    os.environ[REAL_RANKS] = str(max(ranks or 0, config.nproc_per_node * config.max_nodes))
    if as_one:
        os.environ[PLAYED_RANKS], count = f"{count} {ranks or count * config.max_nodes}", 1
    if count > max(MAX_RANKS, devices) and ranks is None:
        note(f"{devices} of {count} ranks run; --ranks {count} starts them all")
        count = devices
    if config.max_nodes > 1 and not as_one:
        count = ranks or max(count, 2)  # one rank would hide all that goes wrong between them
        os.environ.setdefault(RANKS_PER_MACHINE, str(config.nproc_per_node))
        detail("the ranks of one machine run, and no other machine is contacted")
    config.nproc_per_node, config.min_nodes, config.max_nodes, config.max_restarts = count, 1, 1, 0
    config.rdzv_backend, config.rdzv_endpoint = "c10d", "127.0.0.1:0"
    config.local_addr, config.run_id = "127.0.0.1", str(uuid.uuid4())
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    logging.disable()  # the command says what went wrong, once
    return original(config, entrypoint, *args, **kwargs)
