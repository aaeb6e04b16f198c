"""Implements a process group that has NCCL's rules, and that gloo carries."""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import launched_ranks, plays_all_ranks, rank
from trainer_plugins._core.torch_compat import tensors_in

from .. import _private as private
from .._faults import refusal, waiting
from .._memory import shapes
from .._memory.blanks import Layout
from .._private import aten
from .._state import NAME, machine
from . import owners
from .meeting import meet
from .memory import on_host
from .mirror import Mirror

BACKEND, _MIXED_BACKEND = "simccl", "simccl_with_host"


_ProcessGroup: Any = dist.ProcessGroup  # its signatures differ between torch versions


class _Group(_ProcessGroup):
    """A process group that refuses what NCCL refuses, and has gloo exchange the host's views."""

    takes_host_tensors = False

    def __init__(self, store: Any, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)
        is_alone = plays_all_ranks()
        self._gloo: Any = (
            Mirror(size) if is_alone else dist.ProcessGroupGloo(store, rank, size, timeout)
        )
        self._name = ""

    @property
    def _device_types(self) -> list[torch.device]:
        return [*map(torch.device, (NAME, "cpu") if self.takes_host_tensors else (NAME,))]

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
        if not value.is_cpu and value.dtype == torch.int16:
            message = "Input tensor data type is not supported for NCCL process group: Short"
            raise refuse(message, kind=Kind.DTYPE, fix="cast it with .int()", error_type=TypeError)
        # NCCL copies the items of a list of outputs, and takes any dense layout between two ranks.
        is_exempt = depth > 2 or operator.startswith(("send", "recv")) or value.is_cpu
        if not (is_exempt or value.is_sparse or value.is_contiguous() or _is_channels_last(value)):
            raise refuse(
                "Tensors must be contiguous",
                fix="NCCL takes no strided view, though gloo does: pass tensor.contiguous()",
                error_type=ValueError,
            )
        return on_host(value)

    def _start(self, method: str, *args: object) -> object:
        with private.without_modes():
            for tensor in _on_the_device(args):
                owners.require_own(method, tensor)
            return getattr(self._gloo, method)(*self._lower(method, list(args)))

    def _run(self, method: str, *args: object) -> object:
        with private.without_modes():
            self._exchange(method, self._lower(method, list(args)), args)
        return private.finished_work(args[0] if args else None)

    def _exchange(self, method: str, lowered: list[Any], given: object) -> None:
        machine.collectives += 1
        with waiting(method):
            if not plays_all_ranks():
                meet(self._gloo, method, lowered, *_on_the_device(given)[:1])
            if not lacks_values(lowered):
                self._carry(method, lowered)

    def _carry(self, method: str, args: list[Any]) -> None:
        is_an_average = "reduce" in method and args[-1].reduceOp == dist.ReduceOp.AVG
        if method == "allgather" and not plays_all_ranks():
            self._gather_any_shapes(*args)
        elif is_an_average and not (args[0][0].is_floating_point() or args[0][0].is_complex()):
            # NCCL also averages integers, as Lightning asks it to, and rounds toward zero.
            self._gloo.allreduce(args[0], dist.AllreduceOptions()).wait()
            args[0][0].div_(self.size(), rounding_mode="trunc")
        else:
            getattr(self._gloo, method)(*args).wait()

    def _gather_any_shapes(self, outputs: Any, inputs: Any, opts: object = None) -> None:
        """NCCL counts elements and takes another count from each rank. Gloo wants one shape."""
        for root, output in enumerate(outputs[0]):
            source = inputs[0] if root == self.rank() else output
            part = (
                source.detach().reshape(output.numel()).clone(memory_format=torch.contiguous_format)
            )
            self._gloo.broadcast(part.view(torch.uint8), root).wait()
            output.detach().copy_(part.view(output.shape))

    def barrier(self, opts: object = None) -> object:
        return self._run("barrier")

    def send(self, *args: object) -> object:
        return self._start("send", *args)

    def recv(self, *args: object) -> object:
        return self._start("recv", *args)

    def recv_anysource(self, *args: object) -> object:
        return self._start("recv_anysource", *args)

    # Gloo lacks the rest, or takes fewer shapes than NCCL.

    def allreduce(self, tensors: object, opts: Any = None) -> object:
        opts = opts or dist.AllreduceOptions()
        if not isinstance(opts, dist.AllreduceOptions):
            opts, operation = dist.AllreduceOptions(), opts
            opts.reduceOp = operation
        if _on_the_device(tensors):
            _refuse_a_bitwise_reduction(opts.reduceOp)
        return self._run("allreduce", tensors if isinstance(tensors, list) else [tensors], opts)

    def allreduce_coalesced(self, tensors: list[torch.Tensor], opts: Any) -> object:
        for tensor in tensors:
            self.allreduce([tensor], opts.reduceOp)
        return private.finished_work(tensors)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: object = None
    ) -> object:
        with private.without_modes():
            parts = list(output.detach().view(self.size(), *tensor.shape).unbind())
        return self._run("allgather", [parts], [tensor])

    def reduce_scatter_single(self, output: Any, tensor: torch.Tensor, opts: Any) -> object:
        with private.without_modes():
            source, target = self._lower("reduce_scatter", [tensor.contiguous(), output])
            total = shapes.run(aten.clone.default, source)  # on the host: NCCL needs no such copy
            options = dist.AllreduceOptions()
            options.reduceOp = opts.reduceOp
            self._exchange("allreduce", [[total], options], output)
            own_part = total.view(self.size(), *output.shape)[self.rank()]
            shapes.run(aten.copy_.default, target, own_part)
        return private.finished_work([output])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any) -> object:
        with private.without_modes():
            self._lower("reduce_scatter", inputs)
            return self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), opts)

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


_AS_IN_GLOO = "allgather broadcast reduce gather scatter alltoall alltoall_base"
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


def _refuse_a_bitwise_reduction(operation: object) -> None:
    for name in ("BAND", "BOR", "BXOR"):
        if operation == getattr(dist.ReduceOp, name):
            text, fix = f"Cannot use ReduceOp.{name} with NCCL", "use MIN or MAX for flags"
            raise refusal(text, "all_reduce", kind=Kind.COLLECTIVE, fix=fix, error_type=ValueError)


def lacks_values(arguments: object) -> bool:
    """Goes by the tensors' sizes, on which the ranks agree, and not by which of them are blanks."""
    tensors = tensors_in(arguments) if machine.blank_from else ()
    return any(not tensor.is_sparse and Layout.of(tensor).is_large for tensor in tensors)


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
    patches.wrap(dist, "init_process_group", _with_our_backend)
    patches.wrap(dist, "new_group", _with_our_backend)
    patches.set(dist, "is_nccl_available", lambda: True)
    private.send_objects_from(patches, _object_device)
    for name in ("send", "recv"):
        patches.wrap(dist, name, functools.partial(_blocking, name))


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
