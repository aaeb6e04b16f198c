"""Gives hollow CUDA real values: each operator runs CUDA's host code, then the CPU's kernel."""

import ctypes
import threading

import torch
from hollow_cells import FUSED_CELLS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

HOST = torch.device("cpu")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
RUNTIME = ctypes.CDLL(None)
DEVICE, KEY = "cuda", "CUDA"  # npu/ sets its own
STAND_INS = dict(FUSED_CELLS)  # by name, for operators that have no CPU kernel
NO_VALUES = {
    "set_",
    "resize_",
    "resize_as_",
    "record_stream",
    "is_pinned",
    "_pin_memory",
    "is_set_to",
}
# CUDA's host code reads back what a kernel would have computed, so here it may fail on garbage.
READS_BACK = {"index_put", "index_put_", "_index_put_impl_", "index", "bincount", "histc", "isin"}
READS_BACK |= {"masked_scatter_backward", "embedding_dense_backward", "one_hot", "multinomial"}
READS_BACK_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
REFUSALS = ("device", "not implemented for", "dtype", "scalar type")


def on_host(value):
    """The same memory as a host tensor."""
    if isinstance(value, torch.Tensor) and value.device.type == DEVICE:
        storage = value.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), HOST, storage.nbytes()
        )
        if not value.numel():
            return torch.empty(value.size(), dtype=value.dtype, device=HOST)
        empty = torch.empty(0, dtype=value.dtype, device=HOST)
        return empty.set_(alias, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, torch.device) and value.type == DEVICE:
        return HOST
    if isinstance(value, torch.Generator) and value.device.type == DEVICE:
        return None
    return value


def written_by(op, args, kwargs):
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [t for t in tree_leaves([given.get(n) for n in names]) if isinstance(t, torch.Tensor)]


def compute(op, args, kwargs):
    args, kwargs = tree_map(on_host, (args, kwargs))
    name = op.overloadpacket.__name__
    if name in ("_softmax", "_log_softmax") and args[2]:  # half in, float out
        return op(args[0].float(), args[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return op(*args[:3], args[0].dtype).to(args[3])
    if name == "_fused_rms_norm":
        dims = tuple(range(-len(args[1]), 0))
        eps = args[3] or torch.finfo(torch.float32).eps
        return torch.rms_norm(*args), (
            args[0].float().square().mean(dims, keepdim=True) + eps
        ).rsqrt()
    return STAND_INS.get(name, op)(*args, **kwargs)


def fill(shell, value):
    if not isinstance(shell, torch.Tensor):
        return value
    if value is not None:
        if shell.shape != value.shape:
            shell = shell.new_empty(value.shape)
        on_host(shell).copy_(value)
    return shell


def run(op, args, kwargs, device):
    written = written_by(op, args, kwargs)
    before = [on_host(tensor).clone() for tensor in written]
    reads_back = op.overloadpacket.__name__ in READS_BACK or bool(READS_BACK_TAGS & set(op.tags))
    RUNTIME.hollow_read_zeros(reads_back)
    try:
        shells = op(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        is_refusal = any(word in str(error) for word in REFUSALS)
        if not reads_back or (is_refusal and not isinstance(error, torch.OutOfMemoryError)):
            raise
        shells = written[0] if written else None
    finally:
        RUNTIME.hollow_read_zeros(False)
    for tensor, old in zip(written, before, strict=True):
        if tensor.shape == old.shape:
            on_host(tensor).copy_(old)
    values = compute(op, args, kwargs)
    if written:
        for shell, value in zip(tree_leaves(shells), tree_leaves(values), strict=False):
            if not any(shell is tensor for tensor in written):
                fill(shell, value)
        return shells
    if shells is None and values is not None:
        shells = tree_map(lambda value: value.new_empty(0, device=device), values)
    if isinstance(values, tuple | list):
        return type(shells)(fill(*pair) for pair in zip(shells, values, strict=False))
    return fill(shells, values)


def is_composite(op):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), COMPOSITE) and not has_kernel(op.name(), KEY)


class Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)  # DTensor or the compiler is working out shapes
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # DTensor and its kin unwrap first
        with torch._C.DisableTorchFunction():
            devices = [getattr(leaf, "device", leaf) for leaf in tree_leaves((args, kwargs))]
            devices = [d for d in devices if isinstance(d, torch.device)]
            gpus = [d for d in devices if d.type == DEVICE]
            # In inference mode a composite operator arrives whole.
            if gpus and op.namespace == "aten" and is_composite(op):
                with self:
                    return op._op_dk(COMPOSITE, *args, **kwargs)
            name = getattr(op, "overloadpacket", op).__name__
            is_view = getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(
                op, "tags", ()
            )
            if (
                not gpus
                or op.namespace not in ("aten", "fsdp", DEVICE)
                or is_view
                or name in NO_VALUES
                or "empty" in name
            ):
                return op(*args, **kwargs)
            if any(d.type == "meta" for d in devices):
                return op(*args, **kwargs)
            return run(op, args, kwargs, gpus[0])


def install():
    """For this thread and every later one. Kernels that the CPU lacks are switched off."""
    for switch in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{switch}_sdp")(False)
    torch._C._jit_set_texpr_fuser_enabled(False)
    Values().__enter__()
    start = threading.Thread._bootstrap_inner

    def with_values(thread):
        torch._C._push_on_torch_dispatch_stack(Values())
        try:
            start(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = with_values
