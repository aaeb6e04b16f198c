"""How much disk a trainer's checkpoints take, from the first that it writes at full size."""

import math
from pathlib import Path

from trainer_plugins._core.foreign import TrainingArguments
from trainer_plugins._core.ranks import launched_ranks, plays_all_ranks


def size_of(checkpoint: Path) -> int:
    """Where one process plays all ranks, it has written one shard of each kind."""
    shards = launched_ranks() if plays_all_ranks() else 1
    files = (path for path in checkpoint.rglob("*") if path.is_file())
    return sum(path.stat().st_size * (shards if path.suffix == ".distcp" else 1) for path in files)


def saves_in(args: TrainingArguments, steps: int) -> int:
    """Of the real run, or 0 if its steps are not known. "best" is taken to save each time."""
    by_evaluation = args.save_strategy == "best"
    strategy, period = args.save_strategy, args.save_steps
    if by_evaluation:
        strategy, period = args.eval_strategy, args.eval_steps
    if strategy == "epoch":
        return math.ceil(args.num_train_epochs) if args.max_steps <= 0 else 0
    if strategy != "steps" or not period:
        return 0
    return math.ceil(steps / period if period >= 1 else 1 / period) if steps else 0


def most_kept(args: TrainingArguments, saves: int, limit: int | None) -> int:
    """At one time: a trainer writes the new one before it deletes the oldest."""
    if not limit:
        return saves
    limit += limit == 1 and bool(args.load_best_model_at_end)
    return min(saves or limit + 1, limit + 1)
