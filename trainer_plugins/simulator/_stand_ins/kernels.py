"""Turns off the options that need Liger or vLLM. The plain path gives the same tensors."""

from collections.abc import Callable

from ..._base.foreign import Trainer, TrainingArguments
from ..._base.notes import note
from ..._base.ranks import local_rank
from ..._base.stand_ins import CHECK_ARGUMENTS, StandIn
from .._memory.meter import Allocation, Use
from .._state import doubt, machine


def stand_in_for_liger() -> None:
    note("Liger's kernels run as the plain layers", stand_in="Liger")
    if machine.tracker is not None:
        machine.tracker.shares[Use.LOGITS] = 0
        doubt(
            "Liger's fused loss is taken to hold no logits, and its other savings are not counted"
        )


def _stand_in_for_vllm(args: TrainingArguments) -> None:
    note("vLLM's part is done by the model's own generate(), with no server", stand_in="vLLM")
    doubt("generate() is counted in vLLM's place, beside the share that vLLM takes when colocated")
    if machine.full_size and getattr(args, "vllm_mode", "") == "colocate":
        size = args.vllm_gpu_memory_utilization * machine.card.memory
        _engines[:] = [machine.full_size.hold(local_rank() or 0, size, Use.OTHER)]


_engines: list[Allocation] = []


def _arguments(original: Callable[[object], None], args: TrainingArguments) -> None:
    for option in ("use_liger_kernel", "use_liger_loss", "use_liger", "use_vllm"):
        if getattr(args, option, False):
            _stand_in_for_vllm(args) if option == "use_vllm" else stand_in_for_liger()
            setattr(args, option, False)
    original(args)


def _construct(
    original: Callable[..., None], trainer: Trainer, *args: object, **kwargs: object
) -> None:
    for value in (*args, *kwargs.values()):  # the script may have set one since it made them
        if hasattr(value, "per_device_train_batch_size"):
            _arguments(lambda _: None, value)
    original(trainer, *args, **kwargs)


STAND_INS = (
    StandIn(CHECK_ARGUMENTS, _arguments),
    StandIn("transformers.trainer:Trainer.__init__", _construct),
)
