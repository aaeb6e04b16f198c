"""Carries out repairs, and makes a finding of each."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._base.frames import frames, is_stock, package_of
from .._base.groups import is_distributed
from .._base.options import DevicePlacementConfig
from .._findings.errors import DeviceMismatchError
from .._findings.expression import called_function
from .._findings.finding import Finding, Kind, describe
from .._findings.ledger import Explanation, Ledger, finding_at
from .._findings.site import Site
from .._torch_compat import functional_collectives, is_coalescing
from . import collectives, modules
from .call import Call, Plan
from .explain import explain, public_name
from .operations import plan_operation
from .policy import Policy
from .watching import trust

# A line that runs under checkpoint() or in a custom Function runs again, or has a counterpart, in
# backward. After a repair there, backward must be watched too.
_REPLAYING_FILES = (os.path.join("utils", "checkpoint.py"), os.path.join("autograd", "function.py"))


class Repairer:
    """Runs the calls that the mode finds suspect: as they are, repaired, or not at all."""

    def __init__(
        self, config: DevicePlacementConfig, ledger: Ledger, policy: Policy | None = None
    ) -> None:
        self.config, self.ledger, self.policy = config, ledger, policy or Policy()
        self.device = torch.device("cpu")  # this rank's device
        self.is_on = True  # False once detached, for a mode that is still on the stack
        self.interventions = 0
        self.must_watch_backward = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"policy": Policy()}  # a policy belongs to the running command

    def record(
        self,
        kind: Kind,
        operation: str,
        site: Site,
        explanation: Callable[[], Explanation],
        refusal: str | None = None,
    ) -> None:
        """Count a repair that is about to be made, or raise if it is not to be made."""
        self.interventions += 1
        policy = self.policy
        is_refused = refusal is not None or (self.config.strict and policy.raises)

        def make_finding() -> Finding:
            words = explanation().renaming_devices(policy.device_names)
            if refusal:
                words = words._replace(problem=f"{words.problem}, and {refusal}")
            return finding_at(site, kind, operation, words, repaired=not is_refused)

        key = kind, operation, site, is_refused
        self.ledger.enter(key, make_finding)
        if policy.ledger is not None and policy.ledger is not self.ledger:
            policy.ledger.enter(key, make_finding)
        if is_refused and policy.raises:
            raise DeviceMismatchError(str(make_finding()))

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
            self.must_watch_backward |= not all(
                map(is_stock, (*call.args[1:], *call.kwargs.values()))
            )
        elif name == "__set__":  # as in `parameter.data = other`
            trust.notice_move()
        limit = self.config.max_copy_mib * 2**20
        plan = plan_operation(call, self.device, limit)
        if plan is not None and self._moved_a_module(plan, limit):
            plan = plan_operation(call, self.device, limit)
        if call.kwargs.get("generator") is not None:
            call = self._check_generator(call, plan)
        if plan is None:
            return call.run()

        size = plan.bytes_moved()
        refusal = None
        if size > limit:
            refusal = (
                f"the repair would copy {size / 2**20:,.1f} MiB each time, over "
                f"max_copy_mib={self.config.max_copy_mib:g}"
            )
        self._record_plan(call, plan, refusal)
        moved = plan.move()
        result = call.replacing(moved).run()
        plan.write_back(moved)
        return result if plan.result_device is None else result.to(plan.result_device)

    def _record_plan(self, call: Call, plan: Plan, refusal: str | None) -> None:
        site = Site.of_caller()
        if not self.must_watch_backward:
            frame: Any = sys._getframe(1)
            while frame and not frame.f_code.co_filename.endswith(_REPLAYING_FILES):
                frame = frame.f_back
            self.must_watch_backward = frame is not None
        name = public_name(plan.operation)
        self.record(plan.kind, name, site, functools.partial(explain, call, plan, site), refusal)

    def _run_collective(self, call: Call) -> Any:
        # Ranks call accelerate's functions with tensors from wherever, and must still meet.
        callers = (package_of(frame.f_code.co_filename) for frame in frames())
        caller = next((p for p in callers if p not in ("trainer_plugins", "torch", "python")), None)
        plan = collectives.plan_collective(call, self.device, always_device=caller == "accelerate")
        if plan is None:
            return call.run()
        is_lost = plan.copy_back and is_coalescing()
        self._record_plan(call, plan, "a batched result cannot be copied back" if is_lost else None)
        moved = plan.move()
        result = call.replacing(moved).run()
        if plan.result_device is not None:
            return functional_collectives.wait_tensor(result).to(plan.result_device)
        if hasattr(result, "wait"):
            return collectives.PendingWork(result, functools.partial(plan.write_back, moved))
        plan.write_back(moved)
        return result

    def _moved_a_module(self, plan: Plan, limit: float) -> bool:
        on_host = [tensor for tensor in plan.operands.values() if tensor.is_cpu]
        found = (
            modules.forgotten_module(on_host) if on_host and plan.kind is Kind.OPERATION else None
        )
        if found is None:
            return False
        module, frame = found
        if modules.should_stay(module, can_copy_each_time=plan.bytes_moved() <= limit):
            return False
        site, name = Site.of_caller(frame.f_back), type(module).__name__
        devices = [tensor.device for tensor in plan.operands.values() if not tensor.is_cpu]
        device = self.device if self.device in devices or is_distributed() else devices[0]
        reason, fix = modules.obstacle(module, device) or (None, None)

        def explanation() -> Explanation:
            called = called_function(site)
            if called and getattr(called.node, "attr", None) == frame.f_code.co_name:
                called = called._replace(node=called.node.value)  # type: ignore[attr-defined]
            label, tensor = next(modules.named_tensors_of(module))
            suffix = ".to(accelerator.device)"
            return Explanation(
                f"{name} is on the host and got inputs on {devices[0]}",
                [describe(label, tensor, device)],
                fix or f"move it once, where it is created: {called or 'module'}{suffix}",
                [called.followed_by(suffix, safe=False)] if called and not fix else [],
            )

        self.record(Kind.MODULE, name, site, explanation, reason and f"cannot be moved: {reason}")
        modules.move(module, device)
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
        refusal = "another generator would give other numbers"
        self.record(Kind.GENERATOR, name, Site.of_caller(), lambda: explanation, refusal)
        return call._replace(kwargs=call.kwargs | {"generator": None})  # only `check` gets here

    def _pin(self, call: Call) -> Any:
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
