"""Carries out repairs, and makes a finding of each."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from trainer_plugins._core.findings.errors import mismatch_error
from trainer_plugins._core.findings.finding import Finding, Kind, describe
from trainer_plugins._core.findings.ledger import Explanation, Ledger, finding_at
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import frames, is_stock
from trainer_plugins._core.groups import is_distributed
from trainer_plugins._core.options import DevicePlacementConfig
from trainer_plugins._core.torch_compat import is_coalescing, is_in_a_custom_function

from . import collectives, modules, recorded, rules
from .aliases import is_aliased, read_only_while_alive
from .call import Call, Plan
from .explain import explain, explain_module, public_name
from .home import Home, current_device, device_outside_a_trainer
from .operations import doubtful_scalars, plan_operation
from .policy import Policy
from .watching import trust

_CHECKPOINT_FILE = os.path.join("utils", "checkpoint.py")
_SAMPLING_FILES = tuple(os.path.join("data", name) for name in ("sampler.py", "dataloader.py"))


class Repairer:
    """Runs the calls that the mode finds suspect: as they are, repaired, or not at all.

    `run` asks for a `Plan` before the call, records a finding, and then carries the plan out.
    `interventions` counts the repairs, by which a bypass tells that a module's call was not clean.
    """

    def __init__(
        self, config: DevicePlacementConfig, ledger: Ledger, policy: Policy | None = None
    ) -> None:
        self.config, self.ledger, self.policy = config, ledger, policy or Policy()
        self.device = torch.device("cpu")  # this rank's device, if a trainer has told us
        self.replicating_thread: int | None = None  # the others run nn.DataParallel's replicas
        self.receiving = collectives.PendingReceives()
        self.is_on = True  # False once detached, for a mode that is still on the stack
        self.interventions = 0
        self.must_watch_backward = False

    def __getstate__(self) -> dict[str, object]:
        # These belong to the running command.
        return vars(self) | {"policy": Policy(), "receiving": collectives.PendingReceives()}

    def record(
        self,
        kind: Kind,
        operation: str,
        site: Site,
        explanation: Callable[[], Explanation],
        refusal: str | None = None,
        error_type: type[Exception] = RuntimeError,
    ) -> None:
        """Count a repair that is about to be made, or raise if it is not to be made.

        `error_type` is what the script would have got without us.
        """
        self.interventions += 1
        policy = self.policy
        is_refused = refusal is not None or (self.config.strict and policy.raises)

        def make_finding() -> Finding:
            words = explanation().renaming_devices(policy.device_names)
            if refusal:
                words = words._replace(problem=f"{words.problem}, and {refusal}")
            return finding_at(site, kind, operation, words, repaired=not is_refused)

        key = kind, operation, site, site.file, is_refused  # equal code compares equal in any file
        self.ledger.enter(key, make_finding)
        if policy.ledger is not None and policy.ledger is not self.ledger:
            policy.ledger.enter(key, make_finding)
        if is_refused and policy.raises:
            raise mismatch_error(str(make_finding()), error_type)

    def run(self, call: Call) -> Any:
        """Run a call that may mix devices, repaired if the device would refuse it."""
        if not self.is_on:
            return call.run()
        if call.func in collectives.COLLECTIVES:
            return self._run_collective(call)
        name = getattr(call.func, "__name__", "")
        if name == "pin_memory":
            return self._pin(call)
        if name in ("register_hook", "register_post_accumulate_grad_hook"):
            hooks = *call.args[1:], *call.kwargs.values()
            self.must_watch_backward |= not all(map(is_stock, hooks))
        elif name == "__set__":  # as in `parameter.data = other`
            trust.notice_move()
        if scalars := doubtful_scalars(call):  # no finding, since the device may well take them
            call, self.interventions = call.replacing(scalars), self.interventions + 1
        home = self._home(call)
        plan = plan_operation(call, home)
        if plan is not None and not home.is_replica and self._moved_a_module(plan, home):
            plan = plan_operation(call, home)
        if call.kwargs.get("generator") is not None:
            call = self._check_generator(call, plan)
        if plan is None:
            return call.run()
        plan = plan._replace(is_in_replica=home.is_replica)
        if plan.operation == "set_grad":
            return self._assign_gradient(call, plan)

        size = plan.bytes_moved()
        refusal = None
        if size > home.limit:
            refusal = (
                f"the repair would copy {size / 2**20:,.1f} MiB each time, over "
                f"max_copy_mib={self.config.max_copy_mib:g}"
            )
        self._record_plan(call, plan, refusal)
        result = plan.run(call)
        if plan.operation in rules.ARRAYS and self.policy.raises:
            return read_only_while_alive(result, call.args[0])
        return result

    def _home(self, call: Call, default_type: str | None = None) -> Home:
        limit = self.config.max_copy_mib * 2**20
        device = self.device
        if device.type == "cpu":
            device = device_outside_a_trainer(call, default_type)
        if self.replicating_thread in (None, threading.get_ident()) or device.type == "cpu":
            return Home(device, limit)
        return Home(current_device(device.type), limit, is_replica=True)

    def _assign_gradient(self, call: Call, plan: Plan) -> object:
        """`x.grad = g` makes the two one tensor, so `g` itself moves, and no copy of it."""
        ((slot, device),) = plan.moves.items()
        gradient = plan.operands[slot]
        is_held = gradient.requires_grad or is_aliased(gradient)
        refusal = "a copy would not be the tensor that other tensors or autograd refer to"
        self._record_plan(call, plan, refusal if is_held else None)
        if is_held:  # only `check` gets here
            return plan.run(call)
        gradient.data = gradient.to(device)
        return call.run()

    def _record_plan(self, call: Call, plan: Plan, refusal: str | None) -> None:
        site = Site.of_caller()
        # A line in a custom Function or under checkpoint() has a counterpart in backward.
        self.must_watch_backward = (
            self.must_watch_backward
            or is_in_a_custom_function()
            or any(frame.f_code.co_filename.endswith(_CHECKPOINT_FILE) for frame in frames())
        )
        name = public_name(plan.operation)
        error_type = recorded.error_type(plan.operation)
        if plan.kind is Kind.COLLECTIVE:
            error_type = ValueError
        elif plan.operation in rules.ARRAYS:
            error_type = TypeError

        def explanation() -> Explanation:
            return explain(call, plan, site, self._home(call).device)

        self.record(plan.kind, name, site, explanation, refusal, error_type)

    def _device_for_a_collective(self, call: Call, device_type: str) -> torch.device:
        device = self._home(call, device_type).device
        return self.policy.usable_device(device) if self.policy.usable_device else device

    def _run_collective(self, call: Call) -> object:
        if not is_distributed():
            return call.run()
        plan = collectives.plan_collective(
            call, lambda kind: self._device_for_a_collective(call, kind)
        )
        if plan is None:
            return call.run()
        is_lost = plan.copy_back and is_coalescing()
        self._record_plan(call, plan, "a batched result cannot be copied back" if is_lost else None)
        return collectives.run_plan(call, plan, self.receiving)

    def _moved_a_module(self, plan: Plan, home: Home) -> bool:
        on_host = [tensor for tensor in plan.operands.values() if tensor.is_cpu]
        is_candidate = on_host and plan.kind is Kind.OPERATION
        found = modules.forgotten_module(on_host) if is_candidate else None
        if found is None:
            return False
        module, frame = found
        views = modules.views_in_use(module, frame, on_host)
        if modules.should_stay(module, plan.bytes_moved() <= home.limit, views):
            return False
        site = Site.of_caller(frame.f_back)
        devices = [tensor.device for tensor in plan.operands.values() if not tensor.is_cpu]
        device = home.device if home.device in devices or is_distributed() else devices[0]
        reason, fix = modules.obstacle(module, device) or (None, None)
        explanation = functools.partial(explain_module, module, frame, site, device, fix)
        refusal = reason and f"cannot be moved: {reason}"
        self.record(Kind.MODULE, type(module).__name__, site, explanation, refusal)
        modules.move(module, device, views)
        return True

    def _check_generator(self, call: Call, plan: Plan | None) -> Call:
        generator, tensors = call.kwargs["generator"], list(call.tensors().values())
        if call.kwargs.get("device") is not None or not tensors:
            device = torch.empty(0, device=call.kwargs.get("device")).device
        elif plan is not None:
            device = next(iter(plan.moves.values()))
        else:
            device = next((t.device for t in tensors if not t.is_cpu), tensors[0].device)
        if device.type in (generator.device.type, "meta"):
            return call
        name = call.func.__name__
        explanation = Explanation(
            f"{name}() draws on {device} from a generator on {generator.device}",
            [],
            "make the generator where the numbers are drawn, torch.Generator(tensor.device), "
            "or draw on the generator's device and move the result",
        )
        kind, refusal = Kind.GENERATOR, "another generator would give other numbers"
        callers = (frame.f_code.co_filename for frame in frames())
        is_by_default = not tensors and device.type != "cpu"
        if is_by_default and any(file.endswith(_SAMPLING_FILES) for file in callers):
            kind = Kind.SETUP
            explanation = explanation._replace(
                fix="set_default_device() also applies to a DataLoader's sampler, whose generator "
                "is on the host. Remove that call, and move the model and each batch with .to()"
            )
        self.record(kind, name, Site.of_caller(), lambda: explanation, refusal)
        return call._replace(kwargs=call.kwargs | {"generator": None})  # only `check` gets here

    def _pin(self, call: Call) -> object:
        tensor = call.args[0]
        if tensor.is_cpu:
            return call.run()
        explanation = Explanation(
            "pin_memory() got a tensor that is on the device already",
            [describe("tensor", tensor)],
            "return host tensors from the dataset and the collator, or wrap the collator in "
            "DeviceCollator, or turn off pin_memory",
        )
        self.record(Kind.HOST, "pin_memory", Site.of_caller(), lambda: explanation)
        return tensor
