"""Implements a process group that has NCCL's rules, and that gloo carries."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.cuda import nccl

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import launched_ranks, plays_all_ranks, rank
from trainer_plugins._core.torch_compat import tensors_in

from .. import _private as private
from .._faults import refusal, waiting
from .._memory import shapes
from .._private import aten
from .._state import NAME, machine
from . import owners
from .carrier import Carrier
from .meeting import Messages, meet
from .memory import on_host
from .mirror import Mirror

BACKEND, _MIXED_BACKEND = "simccl", "simccl_with_host"
_PAIRED = ("send", "recv")  # These take any layout.
_COPIES_STRIDED_PARTS = torch.__version__ < "2.15"  # of a list, and of what it scatters


_ProcessGroup: Any = dist.ProcessGroup  # its signatures differ between torch versions


class _Group(_ProcessGroup):
    """A process group that refuses what NCCL refuses, and has gloo exchange the host's views."""

    takes_host_tensors = False

    def __init__(self, store: Any, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)
        self._gloo: Any = Mirror(size) if plays_all_ranks() else Carrier(store, rank, size, timeout)
        self._messages, self._name = Messages(store), ""

    @property
    def _device_types(self) -> list[torch.device]:
        return [*map(torch.device, (NAME, "cpu") if self.takes_host_tensors else (NAME,))]

    def _get_backend(self, device: torch.device) -> object:
        return self._gloo

    def set_timeout(self, timeout: object) -> None:
        """No rank waits for a wrong collective here, and a right one may be slower than a GPU's."""

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def _lower(self, operator: str, value: object, depth: int = 0) -> Any:
        if isinstance(value, list):
            return [self._lower(operator, item, depth + 1) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        refuse = functools.partial(
            refusal, operator=operator, operands=[("tensor", value)], kind=Kind.COLLECTIVE
        )
        if value.is_cpu and not self.takes_host_tensors:
            raise refuse("No backend type associated with device type cpu")
        if not value.is_cpu:
            is_copied = depth > 2 and _COPIES_STRIDED_PARTS
            _require_what_nccl_takes(value, refuse, may_be_strided=is_copied or operator in _PAIRED)
        return on_host(value)

    def _start(self, method: str, tensors: list[torch.Tensor], peer: int, tag: int) -> object:
        with private.without_modes():
            lowered = self._lower(method, tensors)
            for tensor in _on_the_device(tensors):
                owners.require_own(method, tensor)
                ends = (self.rank(), peer) if method == "send" else (peer, self.rank())
                self._messages.match(method, (*ends, tag), tensor)
            machine.collectives += 1
            return getattr(self._gloo, method)(lowered, peer, tag)

    def _run(self, method: str, *args: object) -> object:
        with private.without_modes():
            self._exchange(method, self._lower(method, list(args)), args)
        return private.finished_work(args[0] if args else None)

    def _exchange(self, method: str, lowered: list[Any], given: object) -> None:
        machine.collectives += 1
        if "reduce" in method and _on_the_device(given):
            _refuse_a_bitwise_reduction(lowered[-1].reduceOp)
        with waiting(method):
            if meet(self._gloo, method, lowered, *_on_the_device(given)[:1]):
                getattr(self._gloo, method)(*lowered).wait()

    def barrier(self, opts: object = None) -> object:
        return self._run("barrier")

    def send(self, *args: Any) -> object:
        return self._start("send", *args)

    def recv(self, *args: Any) -> object:
        return self._start("recv", *args)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> object:
        if _on_the_device(tensors):
            text, fix = "ProcessGroupNCCL does not support recvAnysource", "give recv() its src"
            error = NotImplementedError
            raise refusal(text, "recv", kind=Kind.COLLECTIVE, fix=fix, error_type=error)
        return self._gloo.recv_anysource(self._lower("recv", tensors), tag)

    # Gloo lacks the rest, or takes fewer shapes than NCCL.

    def allreduce(self, tensors: object, opts: Any = None) -> object:
        opts = opts or dist.AllreduceOptions()
        if not isinstance(opts, dist.AllreduceOptions):
            opts, operation = dist.AllreduceOptions(), opts
            opts.reduceOp = operation
        return self._run("allreduce", tensors if isinstance(tensors, list) else [tensors], opts)

    def allreduce_coalesced(self, tensors: list[torch.Tensor], opts: Any) -> object:
        for tensor in tensors:
            self.allreduce([tensor], opts.reduceOp)
        return private.finished_work(tensors)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: object = None
    ) -> object:
        with private.without_modes():
            self._lower("all_gather", [output, tensor])
            _require_one_dtype("all_gather", output, tensor)
            parts = list(output.detach().view(self.size(), *tensor.shape).unbind())
        return self._run("allgather", [parts], [tensor])

    def gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> object:
        with private.without_modes():
            is_root = self.rank() == opts.rootRank
            parts = [list(output.detach().view(self.size(), *tensor.shape))] if is_root else []
        return self._run("gather", parts, [tensor], opts)

    def alltoall_base(
        self, output: torch.Tensor, tensor: torch.Tensor, taken: Any, given: Any, *opts: object
    ) -> object:
        with private.without_modes():
            self._lower("all_to_all", [output, tensor])
            self._run("alltoall", self._split(output, taken), self._split(tensor, given))
        return private.finished_work([output])

    def _split(self, tensor: torch.Tensor, rows: list[int]) -> list[torch.Tensor]:
        if not rows and len(tensor) % self.size():
            text = "Tensor's dim 0 does not divide equally across group size"
            fix = "pad it, or give all_to_all_single() its split sizes"
            raise refusal(text, "all_to_all", [("tensor", tensor)], kind=Kind.COLLECTIVE, fix=fix)
        return list(tensor.detach().split(rows or [len(tensor) // self.size()] * self.size()))

    def reduce_scatter_single(self, output: Any, tensor: torch.Tensor, opts: Any) -> object:
        return self._reduce_a_part(output, tensor, [output.numel()] * self.size(), opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any) -> object:
        with private.without_modes():
            self._lower("reduce_scatter", [outputs, inputs])
            parts = [part.detach().reshape(-1) for part in inputs[0]]
            return self._reduce_a_part(outputs[0], torch.cat(parts), [*map(len, parts)], opts)

    def _reduce_a_part(self, output: Any, whole: Any, counts: list[int], opts: Any) -> object:
        with private.without_modes():
            whole = whole.contiguous() if _COPIES_STRIDED_PARTS else whole
            source, target = self._lower("reduce_scatter", [whole, output])
            _require_one_dtype("reduce_scatter", output, whole)
            total = shapes.run(aten.clone.default, source)  # on the host: NCCL needs no such copy
            options = dist.AllreduceOptions()
            options.reduceOp = opts.reduceOp
            self._exchange("allreduce", [[total], options], output)
            own_part = total.view(-1).split(counts)[self.rank()].view(output.shape)
            shapes.run(aten.copy_.default, target, own_part)
        return private.finished_work([output])

    def all_gather_single_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], opts: object = None
    ) -> object:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, tensor)
        return private.finished_work(outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], opts: object
    ) -> object:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, tensor, opts)
        return private.finished_work(outputs)


def _forwarding(method: str) -> Function:
    return lambda group, *args: group._run(method, *args)


_AS_IN_GLOO = "allgather broadcast reduce gather scatter alltoall"
for _method in _AS_IN_GLOO.split():
    setattr(_Group, _method, _forwarding(_method))
for _alias, _method in {  # torch 2.13 renamed these
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "all_to_all_single": "alltoall_base",
}.items():
    setattr(_Group, _alias, getattr(_Group, _method))


def _require_what_nccl_takes(
    tensor: torch.Tensor, refuse: Callable[..., Exception], *, may_be_strided: bool
) -> None:
    if tensor.dtype == torch.int16:
        message = "Input tensor data type is not supported for NCCL process group: Short"
        raise refuse(message, kind=Kind.DTYPE, fix="cast it with .int()", error_type=TypeError)
    if tensor.is_sparse:
        raise refuse(
            "NCCL does not support sparse tensors",
            fix="under DDP, make each embedding with sparse=False; else pass tensor.to_dense()",
        )
    if not (may_be_strided or tensor.is_contiguous() or _is_channels_last(tensor)):
        raise refuse(
            "Tensors must be contiguous",
            fix="NCCL takes no strided view, though gloo does: pass tensor.contiguous()",
            error_type=ValueError,
        )


def _require_one_dtype(operator: str, output: torch.Tensor, tensor: torch.Tensor) -> None:
    if output.dtype != tensor.dtype:
        raise refusal(
            "output tensor must have the same type as input tensor",
            operator,
            [("output", output), ("input", tensor)],
            kind=Kind.DTYPE,
            fix="make the output with the input's dtype, as with tensor.new_empty()",
            error_type=TypeError,
        )


def _refuse_a_bitwise_reduction(operation: object) -> None:
    for name in ("BAND", "BOR", "BXOR"):
        if operation == getattr(dist.ReduceOp, name):
            text, fix = f"Cannot use ReduceOp.{name} with NCCL", "use MIN or MAX for flags"
            raise refusal(text, "all_reduce", kind=Kind.COLLECTIVE, fix=fix, error_type=ValueError)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.dim() in layouts and tensor.is_contiguous(memory_format=layouts[tensor.dim()])


class _MixedGroup(_Group):
    takes_host_tensors = True


def _on_the_device(values: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(values) if not tensor.is_cpu]


def register_backends() -> None:
    dist.Backend.register_backend(BACKEND, _Group, devices=[NAME])
    dist.Backend.register_backend(_MIXED_BACKEND, _MixedGroup, devices=[NAME])


def stand_in_for_nccl(patches: Patches) -> None:
    # DataParallel then sums without NCCL, and does not warn that this build of torch lacks it.
    patches.set(nccl, "is_available", lambda tensors: False)
    patches.wrap(dist, "init_process_group", _with_our_backend)
    patches.wrap(dist, "new_group", _with_our_backend)
    patches.set(dist, "is_nccl_available", lambda: True)
    private.send_objects_from(patches, _object_device)
    private.attach_no_flight_recorder(patches)
    for name in _PAIRED:
        patches.wrap(dist, name, functools.partial(_blocking, name))
    patches.wrap(dist.Work, "wait", _wait)


def _wait(original: Function, work: dist.Work, *args: object, **kwargs: object) -> object:
    """Our work is done at once, and torch 2.13 takes no timeout for work of that class."""
    if work.is_completed():
        return original(work)
    if threading.current_thread() is not threading.main_thread():  # The rank may work meanwhile.
        return original(work, *args, **kwargs)
    return _blocking("wait", original, work, *args, **kwargs)


def _blocking(name: str, original: Function, *args: object, **kwargs: object) -> object:
    with waiting(name):
        return original(*args, **kwargs)


def _with_our_backend(original: Function, *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    backend = call.arguments.get("backend")
    if "nccl" in str(backend) or (backend is None and not dist.is_initialized()):
        is_mixed = "cpu:" in str(backend)
        call.arguments["backend"] = f"{NAME}:{_MIXED_BACKEND},cpu:gloo" if is_mixed else BACKEND
        for nccl_only in ("device_id", "pg_options"):
            call.arguments.pop(nccl_only, None)
    if plays_all_ranks():
        _meet_nobody(call.arguments, is_first=not dist.is_initialized())
    return original(*call.args, **call.kwargs)


def _meet_nobody(arguments: dict[str, Any], *, is_first: bool) -> None:
    if "gloo" in str(arguments.get("backend")):
        arguments["backend"] = f"{NAME}:{_MIXED_BACKEND},cpu:{_MIXED_BACKEND}"
    if is_first:
        arguments.pop("init_method", None)
        arguments["store"] = dist.HashStore()
        for name, launched in (("rank", rank()), ("world_size", launched_ranks())):
            if arguments.get(name, -1) < 0:
                arguments[name] = launched


def _object_device(original: Function, group: object = None) -> object:
    if isinstance(ours := group or dist.group.WORLD, _Group):
        return torch.device("cpu" if ours.takes_host_tensors else f"{NAME}:{machine.current}")
    return original(group)
