"""Works out which checkpoints a trainer's real run saves, and which of them the job reads."""

import math
import re
from pathlib import Path

from trainer_plugins._core.foreign import TrainingArguments
from trainer_plugins._core.ranks import launched_ranks, plays_all_ranks

COMPUTED = 0  # stands for a step that the job computes, as in f"checkpoint-{step}"
_NAME = re.compile(r"checkpoint-(\d{1,9}|$)")


def steps_named_in(text: str) -> set[int]:
    """Returns 500 for `out/checkpoint-500`."""
    return {int(step or COMPUTED) for step in _NAME.findall(text)}


def size_of(checkpoint: Path) -> int:
    """Where one process plays all ranks, it has written one shard of each kind."""
    shards = launched_ranks() if plays_all_ranks() else 1
    files = (path for path in checkpoint.rglob("*") if path.is_file())
    return sum(path.stat().st_size * (shards if path.suffix == ".distcp" else 1) for path in files)


def saves_in(args: TrainingArguments, steps: int) -> int:
    """Returns how often the real run saves, or 0 if unknown. "best" is taken to save each time."""
    by_evaluation = args.save_strategy == "best"
    strategy, period = args.save_strategy, args.save_steps
    if by_evaluation:
        strategy, period = args.eval_strategy, args.eval_steps
    if strategy == "epoch":
        return math.ceil(args.num_train_epochs) if args.max_steps <= 0 else 0
    if strategy != "steps" or not period:
        return 0
    is_a_share = period < 1  # of the whole run
    return steps and math.ceil((1 if is_a_share else steps) / period)


def most_kept(args: TrainingArguments, saves: int, limit: int | None) -> int:
    """Returns the most that exist at once. A trainer saves before it deletes the oldest."""
    if not limit:
        return saves
    if limit == 1 and args.load_best_model_at_end:  # The best stays beside the newest.
        limit = 2
    return min(saves or limit + 1, limit + 1)
