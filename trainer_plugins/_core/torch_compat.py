"""Holds every private torch name that is used outside the simulator.

Those on a hot path are plain aliases or `attrgetter`s, so using one adds no Python call.
tests/core/test_upstream.py tries them all, and finds any private name that is used elsewhere.
"""

import ctypes
import importlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_torch: Any = torch

# The stack of torch function modes
mode_count = _torch._C._len_torch_function_stack
mode_at = _torch._C._get_function_stack_at
pop_mode = _torch._C._pop_torch_function_stack
push_mode = _torch._C._push_on_torch_function_stack
without_modes = _torch._C.DisableTorchFunction
gives_plain_tensors = _torch._C._disabled_torch_function_impl

# Operators
Overload = _torch._ops.OpOverload
OverloadPacket = _torch._ops.OpOverloadPacket
qualified_name_of = attrgetter("_qualified_op_name")
pack_padded_sequence = _torch._pack_padded_sequence


def schemas_of(name: str) -> list[Any]:
    """Returns the schema of each overload of an aten operator, or none if there is no such name."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, OverloadPacket) else ()
    return [getattr(packet, overload)._schema for overload in overloads]


# Tensors
base_of = attrgetter("_base")
version_of = attrgetter("_version")
address_of = attrgetter("_cdata")
gradient_metadata_of = attrgetter("_input_metadata")
sparse_indices, sparse_values = _torch.Tensor._indices, _torch.Tensor._values
can_take_data_of = _torch._has_compatible_shallow_copy_type
gradient_hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

leaves_of = _torch.utils._pytree.tree_leaves
running_backward_node = _torch._C._current_autograd_node


def _read_use_count(address: int) -> int:
    """Before torch 2.8 only CUDA builds have the function. The count follows the vtable pointer."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


storage_use_count = getattr(_torch._C, "_storage_Use_Count", _read_use_count)


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], object], tree: object) -> Any:
    return _torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


# Modules
children_of = attrgetter("_modules")
tensor_tables_of = attrgetter("_parameters", "_buffers")
forward_hooks_of = attrgetter("_forward_hooks", "_forward_pre_hooks")
backward_hooks_of = attrgetter("_backward_hooks", "_backward_pre_hooks")
GLOBAL_FORWARD_HOOKS = (
    _torch.nn.modules.module._global_forward_hooks,
    _torch.nn.modules.module._global_forward_pre_hooks,
)
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
MODULE_CALL = _torch.nn.Module._call_impl.__code__
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
communication_hooks_of = attrgetter("_comm_hooks")  # of DDP's wrapper
FSDP_MARKS = ("_is_fsdp_managed_module", "_fsdp_flattened")

# Optimizers
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
GLOBAL_STEP_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def plain_name(path: str) -> str:
    """Returns a parameter's path without the parts that torch's wrappers add."""
    return ".".join(part for part in path.split(".") if part not in WRAPPED_CHILDREN)


# Functions that we wrap, each as its owner and its name
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
REPLICATE = (torch.nn.Module, "_replicate_for_data_parallel")
CONVERT_TENSORS = (torch.nn.Module, "_apply")
SWAP_TENSOR = (_torch.nn.utils._named_member_accessor, "swap_tensor")

# Dynamo
traced_stack = _torch._guards.TracingContext.extract_stack


def never_compile_alone(function: Any) -> None:
    """Dynamo may still trace `function` as a part of its caller."""
    importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)


def is_tracing_a_full_graph() -> bool:
    return bool(_torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph)


# Collectives. A build without torch.distributed has none.
functional_collectives = _torch.ops._c10d_functional


def group_named(name: str) -> Any:
    return _torch.distributed.distributed_c10d._resolve_process_group(name)


def default_store() -> Any:
    return _torch.distributed.distributed_c10d._get_default_store()


def is_coalescing() -> bool:
    """Whether collectives are being batched, as under `batch_isend_irecv`."""
    return bool(_torch.distributed.distributed_c10d._world.pg_coalesce_state)


# Autograd
def saved_target_of(node: Any) -> Any:
    """Returns a cross entropy node's target, unless a hook has packed it: unpacking has effects."""
    is_plain = getattr(node._raw_saved_target, "unpack_hook", True) is None
    return node._saved_target if is_plain else None


def is_in_a_custom_function() -> bool:
    """`Function.apply` leaves no Python frame in torch 2.14, but it turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is inside `vmap` or `grad`, and so has no values of its own."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def nodes_behind(roots: object) -> Iterator[Any]:
    """Autograd's nodes behind the tensors in `roots`, nearest first."""
    edge_of = torch.autograd.graph.get_gradient_edge
    pending: list[Any] = [
        t.grad_fn or edge_of(t).node for t in tensors_in(roots) if t.requires_grad
    ]
    seen = set()
    for node in pending:
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node
