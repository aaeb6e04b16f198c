"""Has transformers compare a DeepSpeed config with the job as written, and not as we cut it."""

from trainer_plugins._core.foreign import Method, Trainer, TrainingArguments
from trainer_plugins._core.notes import note
from trainer_plugins._core.ranks import real_ranks
from trainer_plugins._core.stand_ins import StandIn

from .coverage import as_written, real_steps

_MODULE = "transformers.integrations.deepspeed"


class _AsWritten:
    """Shows a trainer's arguments with the values of the real run."""

    def __init__(self, args: TrainingArguments) -> None:
        vars(self).update(as_written(args), _args=args, world_size=real_ranks())

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_args"], name)


def _compare(original: Method, config: object, args: TrainingArguments, *rest: object) -> object:
    return original(config, _AsWritten(args), *rest)


def _start(original: Method, trainer: Trainer, num_training_steps: int, **kwargs: object) -> object:
    rows = trainer.train_dataset
    steps = num_training_steps and real_steps(trainer.args, rows, num_training_steps)
    config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config
    schedule = config.get("scheduler", {}).get("params", {})
    if num_training_steps and not steps:
        for name in ("total_num_steps", "warmup_num_steps"):
            if schedule.get(name, "auto") != "auto":
                note(f"DeepSpeed's {name} is not checked, since the real run's steps are not known")
                schedule[name] = "auto"
    return original(trainer, steps or num_training_steps, **kwargs)


STAND_INS = (
    StandIn(f"{_MODULE}:HfTrainerDeepSpeedConfig.trainer_config_process", _compare),
    StandIn(f"{_MODULE}:deepspeed_init", _start),
)
