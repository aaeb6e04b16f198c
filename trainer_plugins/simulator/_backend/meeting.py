"""Has the ranks compare each collective before it runs. Where they differ, NCCL would hang."""

import json
from typing import Any

import torch
import torch.distributed as dist

from trainer_plugins._core.findings.finding import RANK_GONE, Kind
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import frames
from trainer_plugins._core.ranks import has_lost_a_peer
from trainer_plugins._core.torch_compat import tensors_in

from .._faults import refusal
from . import owners

_SIZE = 2048
_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall_base": "all_to_all"}
SAME_COLLECTIVES = (
    "every rank must make the same collectives in the same order. Look for one that depends on the "
    "rank or on the data, such as evaluate(), predict() or gather() under `if is_main_process`"
)
_FSDP = ("torch.distributed.fsdp._fully_shard._fsdp_state", "torch.distributed.fsdp._runtime_utils")
_SAME_MODULES = (
    "FSDP gathers a module's weights from all ranks, so each rank must run the same modules. Look "
    "for one that a rank skips, such as the vision layers for a batch with no picture, and run it "
    "on a dummy input there"
)


def meet(gloo: Any, method: str, args: list[object], tensor: torch.Tensor | None = None) -> None:
    """`tensor` is one of this rank's arguments that is on a device, if any is."""
    name = _NAMES.get(method, method)
    gpu = None if tensor is None else owners.gpu_of(tensor.device.index)
    description = name, _sizes(method, args), Site.of_caller().place[-200:], dist.get_rank(), gpu
    mine = json.dumps(description).encode().ljust(_SIZE)
    buffers = [torch.empty(_SIZE, dtype=torch.uint8, device="cpu") for _ in range(gloo.size())]
    try:
        gloo.allgather([buffers], [torch.frombuffer(bytearray(mine), dtype=torch.uint8)]).wait()
    except RuntimeError as error:
        if not has_lost_a_peer(error):
            raise
        message = f"{name}() waits for a rank that has finished, so NCCL would hang"
        raise refusal(message, RANK_GONE, kind=Kind.HANG, fix=SAME_COLLECTIVES) from None
    calls = [json.loads(buffer.numpy().tobytes()) for buffer in buffers]
    if all(call[:2] == calls[0][:2] for call in calls):
        if tensor is not None:
            owners.claim(name, tensor, dict(call[3:] for call in calls))
        return
    where = ", ".join(
        f"rank {rank} is in {name}({sizes}) at {line}"
        for rank, (name, sizes, line, *_) in enumerate(calls)
    )
    fix = SAME_COLLECTIVES
    if any(frame.f_globals.get("__name__", "").startswith(_FSDP) for frame in frames()):
        fix = _SAME_MODULES
    elif len({(name, line) for name, _, line, *_ in calls}) == 1:
        fix = "give it one size and dtype on all ranks, as with accelerator.pad_across_processes()"
    raise refusal(f"the ranks disagree, so NCCL would hang: {where}", name, kind=Kind.HANG, fix=fix)


def _sizes(method: str, args: list[object]) -> str:
    """What all ranks must agree on. NCCL sees counts of elements, and not shapes."""
    if method.startswith("alltoall") or not args:
        return ""
    tensors = tensors_in(args[1 if method == "gather" else 0])[:16]
    sizes = [f"{str(t.dtype)[6:]}[{t.numel()}]" for t in tensors]
    root = [f"root {args[-1].rootRank}"] if hasattr(args[-1], "rootRank") else []
    return ", ".join([*(sizes if len(set(sizes)) > 1 else sizes[:1]), *root])
