"""Has the ranks compare each collective before it runs. Where they differ, NCCL would hang."""

import collections
import json
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainer_plugins._core.findings.finding import RANK_GONE, Kind
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import frames
from trainer_plugins._core.ranks import has_lost_a_peer, plays_all_ranks
from trainer_plugins._core.torch_compat import tensors_in

from .._faults import refusal
from .._memory.blanks import Layout
from .._state import machine
from . import owners

_SIZE = 2048
_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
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
_SAME_SIZES = "make each receiver's tensor as large as what is sent: exchange the sizes first"


class _Call(NamedTuple):
    """One rank's call. `sent` and `expected` are its bytes to and from each rank."""

    name: str
    sizes: str
    line: str
    rank: int
    gpu: str | None
    sent: list[int]
    expected: list[int]
    blank_from: int
    is_large: bool  # too large to have values on that rank


def meet(gloo: Any, method: str, args: list[Any], tensor: torch.Tensor | None = None) -> bool:
    """Returns whether any rank has values to exchange.

    `tensor` is one of this rank's arguments that is on a device, if any is.
    """
    tensors = tensors_in(args) if machine.blank_from else ()
    is_large = any(not each.is_sparse and Layout.of(each).is_large for each in tensors)
    if plays_all_ranks():
        return not is_large
    name = _NAMES.get(method, method)
    gpu = None if tensor is None else owners.gpu_of(tensor.device.index)
    line, parts = Site.of_caller().place[-200:], _parts(method, args)
    values = machine.blank_from, is_large
    own = _Call(name, _sizes(method, args), line, dist.get_rank(), gpu, *parts, *values)
    mine = json.dumps(own).encode().ljust(_SIZE)
    buffers = [torch.empty(_SIZE, dtype=torch.uint8, device="cpu") for _ in range(gloo.size())]
    try:
        gloo.allgather([buffers], [torch.frombuffer(bytearray(mine), dtype=torch.uint8)]).wait()
    except RuntimeError as error:
        if not has_lost_a_peer(error):
            raise
        message = f"{name}() waits for a rank that has finished, so NCCL would hang"
        raise refusal(message, RANK_GONE, kind=Kind.HANG, fix=SAME_COLLECTIVES) from None
    calls = [_Call(*json.loads(buffer.numpy().tobytes())) for buffer in buffers]
    if len({(call.name, call.sizes) for call in calls}) > 1:
        raise _disagreement(name, calls)
    expected_of_each = zip(*(call.expected for call in calls), strict=False)
    for source, sizes in zip(calls, expected_of_each, strict=False):
        for target, sent, expected in zip(calls, source.sent, sizes, strict=False):
            _require_a_match(name, (source.rank, target.rank), sent, expected)
    if tensor is not None:
        owners.claim(name, tensor, {call.rank: call.gpu for call in calls})
    # One rank's batch may have cost it its values, and the others now receive made-up ones.
    machine.blank_from = min(filter(None, (call.blank_from for call in calls)), default=0)
    return not all(call.is_large for call in calls)


def _disagreement(name: str, calls: list[_Call]) -> Exception:
    where = ", ".join(f"rank {c.rank} is in {c.name}({c.sizes}) at {c.line}" for c in calls)
    fix = SAME_COLLECTIVES
    if any(frame.f_globals.get("__name__", "").startswith(_FSDP) for frame in frames()):
        fix = _SAME_MODULES
    elif len({(call.name, call.line) for call in calls}) == 1:
        fix = "give it one size and dtype on all ranks, as with accelerator.pad_across_processes()"
    text = f"the ranks disagree, so NCCL would hang: {where}"
    return refusal(text, name, kind=Kind.HANG, fix=fix)


def _parts(method: str, args: list[Any]) -> tuple[list[int], list[int]]:
    """Returns `sent` and `expected`, for the collectives in which they may differ by rank."""
    if method == "allgather":
        return _parts("alltoall", [args[0][0], args[1] * len(args[0][0])])
    if method == "alltoall":
        return [part.nbytes for part in args[1]], [part.nbytes for part in args[0]]
    return [], []


def _require_a_match(name: str, ranks: tuple[int, ...], sent: int, expected: int) -> None:
    if sent != expected:
        text = f"rank {ranks[0]} sends {sent:,} bytes and rank {ranks[1]} expects {expected:,}"
        raise refusal(f"{text}, so NCCL would hang", name, kind=Kind.HANG, fix=_SAME_SIZES)


class Messages:
    """Compares the sizes at the two ends of a send. Neither may wait, so the later one does it."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self._counts = store, collections.Counter[tuple[int, ...]]()

    def match(self, method: str, channel: tuple[int, ...], tensor: torch.Tensor) -> None:
        """`channel` is the sender, the receiver and the tag."""
        self._counts[channel] += 1
        key, own = f"message {channel} {self._counts[channel]}", tensor.nbytes
        # Each end adds one more than its size, so that an empty message leaves a trace too.
        if (other := self._store.add(key, own + 1) - own - 2) >= 0:
            self._store.delete_key(key)
            _require_a_match(method, channel, *((own, other) if method == "send" else (other, own)))


def _sizes(method: str, args: list[object]) -> str:
    """What all ranks must agree on. NCCL sees counts of elements, and not shapes."""
    if method == "alltoall" or not args:
        return ""
    tensors = tensors_in(args[1 if method == "gather" else 0])[:16]
    sizes = [f"{str(t.dtype)[6:]}[{t.numel()}]" for t in tensors]
    root = [f"root {args[-1].rootRank}"] if hasattr(args[-1], "rootRank") else []
    return ", ".join([*(sizes if len(set(sizes)) > 1 else sizes[:1]), *root])
