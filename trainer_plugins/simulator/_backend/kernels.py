"""Runs each operator with the CPU's kernel, after CUDA's checks."""

import functools
import re
from typing import Any

import torch

from trainer_plugins._core.foreign import Method
from trainer_plugins._core.torch_compat import map_tensors

from .. import _private as private
from .. import _rules
from .._faults import refusal
from .._memory import shapes
from .._memory.meter import Use
from .._preconditions import PRECONDITIONS, require_preconditions
from .._private import Operator, aten
from .._state import NAME, SimulatorError, counts, machine
from . import memory
from .memory import HOST, on_device, on_host, rebind, resolve
from .randomness import drawing_from, require_device_generator
from .repeats import repeating
from .widening import run_widened

# These touch only a tensor's description, so the host's kernel can take a device tensor as it is.
_METADATA = {
    "CPU": (
        *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
        *("is_set_to", "set_.source_Tensor", "set_.source_Storage", "_nested_view_from_buffer"),
        "set_.source_Storage_storage_offset",
    ),
    "SparseCPU": (
        *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim"),
        *("is_coalesced", "_coalesced_", "_sparse_coo_tensor_with_dims_and_tensors"),
        *("_sparse_coo_tensor_with_dims", "copy_sparse_to_sparse_", "copy_", "sparse_resize_"),
    ),
    "NestedTensorCPU": (
        *("values", "_nested_tensor_size", "_nested_tensor_strides"),
        "_nested_tensor_storage_offsets",
    ),
}
# torch would split these up in a way that only it knows for an unknown device.
_WHOLE = ("convolution_backward", "_grouped_mm", "_linalg_check_errors")

# The CPU gives their result the layout of a channels-last input, and CUDA makes it contiguous.
_CONTIGUOUS = (
    *("native_group_norm", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "max_unpool2d"),
    *(f"{mode}_pad{dims}d" for mode in ("reflection", "replication") for dims in (2, 3)),
)

_NO_HALF_KERNEL = re.compile("not implemented for '(Half|BFloat16|ComplexHalf)'")

_MIXED_DTYPES = re.compile("expected scalar type|mixed dtype")

# CUDA keeps their numbers in float32, so `half.clamp(min=-1e9)` does not overflow there.
_TAKE_WIDE_NUMBERS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "add", "sub")
_OVERFLOWS_A_HALF = re.compile("converted to type (c10|at)::(Half|BFloat16) without overflow")

_DIVISION_BY_ZERO = (
    "An integer tensor is divided by zero. CUDA would go on with arbitrary values, which cannot be "
    "simulated. Keep the divisor above zero, as with .clamp(min=1)."
)

# Most CPUs run these several times faster in float32 than in half precision.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_HALVES = ({torch.float16}, {torch.bfloat16})


class _Kernel:
    """Runs one operator on the simulated device.

    It takes host views of the operands, applies CUDA's rules for devices and dtypes, calls the
    CPU's kernel, and returns device views of the results.
    """

    def __init__(self, op: Operator) -> None:
        self.op = op
        self.tensor_positions = private.tensor_positions(op)
        self.takes_numbers = private.takes_numbers_for_tensors(op)
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.name = op.overloadpacket.__name__.removesuffix("_")
        arguments = dict(private.signature(op))
        self.names, self.outputs = list(arguments), private.output_names(op)
        self.written = frozenset(name for name, is_written in arguments.items() if is_written)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        _refuse_in_a_fork(self.name)
        counts.kernels += not self.name.startswith("empty")
        with private.without_modes(), private.without_key("AutocastCPU"):
            call = _Call()
            host_args = [call.lower(*pair) for pair in zip(self.names, args, strict=False)]
            host_kwargs = {name: call.lower(name, value) for name, value in kwargs.items()}
            device = _rules.common_device(self.name, call.operands, self.written)
            device = call.device or device or call.operands[0][1].device
            if call.generator is not None:
                require_device_generator(self.name, call.generator)
            if self.name in PRECONDITIONS and device != HOST:
                require_preconditions(self.name, self._by_name(host_args, host_kwargs))
            machine.elements += sum(tensor.numel() for _, tensor in call.operands)
            counts.syncs += _rules.syncs(self.name, call.operands, kwargs)
            if self.name in _rules.INDEXING:
                counts.host_to_device += sum(n == "indices" and t.is_cpu for n, t in call.operands)
            operands = self._with_numbers(call.operands, host_args)
            compute = self._compute
            if self.is_random and machine.own_stream and device != HOST:
                compute = drawing_from(machine.own_stream)(compute)
            result = compute(operands, host_args, host_kwargs)
            if self.name in _CONTIGUOUS and not self.written:
                result = map_tensors(_contiguous, result)
            if self.name.startswith("empty") and device != HOST:
                memory.announce_a_large_tensor(result)
            if machine.tracker is not None and device != HOST:
                hosts = [call.hosts[id(tensor)] for _, tensor in call.operands]
                machine.tracker.track_results(self.name, hosts, result, device.index)
            if self.written:
                call.follow_resizes(self.written)
            return call.lift(result, device)

    def _with_numbers(
        self, operands: list[_rules.Operand], args: list[Any]
    ) -> list[_rules.Operand]:
        """C++ wraps a number as a tensor, and Python gets it bare. The rules need its dtype.

        `args` gets the tensor as well, unless the operator takes the number.
        """
        for position in self.tensor_positions:
            if type(number := args[position]) in (bool, int, float, complex):
                dtype = torch.result_type(first := operands[0][1], number)
                if not self.takes_numbers:
                    args[position] = torch.tensor(number, dtype=dtype)
                if position and dtype == first.dtype:
                    operands = [*operands, (self.names[position], first)]
        return operands

    def _compute(self, operands: list[_rules.Operand], args: list[Any], kwargs: Any) -> Any:
        named = zip(self.names, args, strict=False)
        dtypes = _rules.result_dtypes(self.name, operands, self.outputs, named)
        result = shapes.without_values(self.op, args, kwargs)
        if result is not NotImplemented:
            return result
        is_slow = self.name in _PRODUCTS and {t.dtype for _, t in operands} in _HALVES
        if dtypes is None and (machine.keeps_the_cpus_bits or not is_slow):
            try:
                return self.op(*args, **kwargs)
            except RuntimeError as error:  # raised before the kernel has read or drawn anything
                if str(error) == "ZeroDivisionError":
                    raise SimulatorError(_DIVISION_BY_ZERO) from None
                if not self._is_the_cpus_limit(str(error)):
                    raise
        return run_widened(self.op, self._by_name(args, kwargs), self.written, dtypes)

    def _by_name(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def _is_the_cpus_limit(self, message: str) -> bool:
        """Whether CUDA would have taken the call, which can then run in a wider dtype."""
        if _NO_HALF_KERNEL.search(message):
            return True
        if self.name.removeprefix("_foreach_") in _TAKE_WIDE_NUMBERS:
            return bool(_OVERFLOWS_A_HALF.search(message))
        # A backward kernel gets what forward saved, which is in CUDA's dtypes.
        return "backward" in self.name and bool(_MIXED_DTYPES.search(message))


class _Call:
    """Turns one call's arguments into host views, and its results back into device tensors."""

    __slots__ = ("device", "generator", "hosts", "operands", "originals")

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.generator: torch.Generator | None = None
        self.operands: list[_rules.Operand] = []
        self.hosts: dict[int, torch.Tensor] = {}
        self.originals: dict[int, torch.Tensor] = {}

    def lower(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.operands.append((name, value))
            if id(value) not in self.hosts:
                self.hosts[id(value)] = host = on_host(value)
                self.originals[id(host)] = value
            return self.hosts[id(value)]
        kind = type(value)
        if kind is list:
            return [self.lower(name, item) for item in value]
        if kind is torch.device:
            self.device = resolve(value) if value.type == NAME else value
            return HOST
        if name == "generator":
            self.generator = value
        return value

    def follow_resizes(self, written: frozenset[str]) -> None:
        for name, tensor in self.operands:
            host = self.hosts[id(tensor)]
            if name not in written or host is tensor or tensor.is_nested:
                continue
            if tensor.is_sparse:
                aten.copy_sparse_to_sparse_(tensor, on_device(host.clone(), tensor.device))
            elif _layout(host) != _layout(tensor):
                rebind(tensor, host)

    def lift(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) in self.originals:
                return self.originals[id(value)]
            return value if device == HOST else on_device(value, device)
        if isinstance(value, list | tuple):
            return type(value)(self.lift(item, device) for item in value)
        return value


def _contiguous(host: torch.Tensor) -> torch.Tensor:
    if host.is_contiguous():
        return host
    return shapes.run(aten.clone.default, host, memory_format=torch.contiguous_format)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _refuse_in_a_fork(operator: str) -> None:
    if machine.forked:
        raise refusal(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
            "you must use the 'spawn' start method",
            operator,
            fix="keep the dataset and the collator on the host, and let the training loop or "
            "DeviceCollator move the batch",
        )


def _count_copy(source: torch.device, target: torch.device, non_blocking: bool) -> None:
    _refuse_in_a_fork("copy")
    if source == target or "meta" in (source.type, target.type):
        return
    if source == HOST:
        counts.host_to_device += 1
    elif target == HOST:
        counts.device_to_host += 1
        counts.syncs += not non_blocking
    else:
        counts.device_to_device += 1


@functools.cache
def _kernel(op: Operator | str) -> Method:
    kernel = _Kernel(private.find_operator(op) if isinstance(op, str) else op)
    if kernel.written or private.depends_on_values(kernel.op):
        return kernel
    return repeating(kernel.name, kernel)


def run_on_host(op: Operator | str, /, *args: object, **kwargs: object) -> Any:
    return _kernel(op)(*args, **kwargs)


def _fallback(op: Operator, /, *args: object, **kwargs: object) -> Any:
    try:
        return run_on_host(op, *args, **kwargs)
    except NotImplementedError as error:
        raise SimulatorError(f"{op} cannot be simulated: it has no CPU kernel.") from error


def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> Any:
    with private.without_modes():
        _count_copy(source.device, target.device, non_blocking)
        if not (
            machine.full_size and source.shape == target.shape and memory.holds_a_blank(target)
        ):
            shapes.run(aten.copy_.default, on_host(target), on_host(source))
    return target


def _to_copy(source: torch.Tensor, **options: Any) -> torch.Tensor:
    with private.without_modes():
        device = options.pop("device", None) or source.device
        device = resolve(device) if device.type == NAME else device
        options.pop("pin_memory", None)
        _count_copy(source.device, device, options.pop("non_blocking", False))
        if device.type not in (NAME, "cpu"):
            return aten._to_copy(on_host(source), device=device, **options)
        memory.announce_a_large_tensor(host := on_host(source), options.get("dtype"))
        copy = shapes.run(aten._to_copy.default, host, device=HOST, **options)
        if device.type != NAME:
            return copy
        if machine.tracker is not None and isinstance(source, torch.nn.Parameter):
            machine.tracker.track(copy.untyped_storage(), device.index, Use.WEIGHTS)
        elif machine.tracker is not None:
            machine.tracker.track_results("to", [host], copy, device.index)
        return on_device(copy, device)


def register_kernels(special: dict[str, Method]) -> None:
    """`special` holds the operators for which the CPU's kernel will not do."""
    to_copy = repeating("to", _to_copy)
    general: list[Method] = [run_on_host, _fallback, _copy_from, to_copy]
    for kernel in (*general, *special.values()):
        private.hide_from_dynamo(kernel)
    for host_key, names in _METADATA.items():
        key = host_key.replace("CPU", "PrivateUse1")
        keys = private.key_set(host_key)
        kernels: dict[str, Method] = {"_to_copy": to_copy}
        for name in names:
            kernels[name] = functools.partial(private.find_operator(name).redispatch, keys)  # type: ignore[union-attr]
        if host_key == "CPU":
            kernels |= {"_copy_from": _copy_from, **special}
        # Named one by one, since a fallback yields to any decomposition, which is slower and
        # rounds differently.
        for name in private.operators_with_kernel(host_key) | set(_WHOLE):
            kernels.setdefault(name, functools.partial(run_on_host, name))
        for name in kernels.keys() - private.operators_with_kernel(key):
            private.register(name, kernels[name], key)
        private.register("*", _fallback, key)
    for key in ("Conjugate", "Negative"):  # resolving the bit is itself a copy
        private.register("_copy_from", torch.library.fallthrough_kernel, key)
    # As with CUDA, Module.to() must keep each Parameter object, or an optimizer goes stale.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        private.register("_has_compatible_shallow_copy_type", _same_layout, key)


def _same_layout(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.layout == new.layout and not (old.is_meta or new.is_meta)
