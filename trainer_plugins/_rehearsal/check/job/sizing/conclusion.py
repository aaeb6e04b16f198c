"""Makes a measurement of the tracked memory, and a finding of a job that does not fit."""

from typing import Any

from trainer_plugins._core.cards import in_gib
from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.findings.ledger import Explanation, finding_at
from trainer_plugins._core.ranks import launched_ranks
from trainer_plugins.simulator._interface import Tracker, Use

from ...measurement import GpuPeak, Measurement
from .batches import LongestRow
from .forecast import Forecast
from .observer import Observer, Stage

_WORTH_SAYING = 0.03  # of the need, for a saving


def conclude(
    tracker: Tracker, observer: Observer, longest: dict[Stage, LongestRow], has_unseen_rows: bool
) -> Measurement | None:
    """None if nothing was on a GPU."""
    used = [index for index in sorted(tracker.gpus) if tracker.gpu(index).peak.size]
    if not used:
        return None
    measurement = Measurement(
        tracker.card,
        launched_ranks(),
        tracker.context,
        [_peak(tracker, observer, index) for index in used],
        sorted(tracker.lengths),
        has_unseen_rows,
        list(tracker.uncertainties),
    )
    if not measurement.fits:
        _advise(measurement, tracker, observer, longest)
    return measurement


def _peak(tracker: Tracker, observer: Observer, index: int) -> GpuPeak:
    gpu = tracker.gpu(index)
    parts = {use.name.lower(): 0 for use in Use}
    for number in gpu.held(end=gpu.peak.moment):
        parts[Use(gpu.uses[number]).name.lower()] += gpu.sizes[number]
    parts["other"] += gpu.peak.size - sum(parts.values())  # the allocator rounds up
    site, stage = gpu.peak.site, Forecast(tracker, observer, index).stage_at(gpu.peak.moment)
    assert site is not None
    place: tuple[Any, ...] = site.file, site.line, *(site.user or (None, None))
    return GpuPeak(index, gpu.peak.size, gpu.most_needed - gpu.peak.size, parts, stage.name, *place)


def _advise(
    measurement: Measurement, tracker: Tracker, observer: Observer, longest: dict[Stage, LongestRow]
) -> None:
    gpu = tracker.gpu(measurement.fullest.index)
    forecast = Forecast(tracker, observer, measurement.fullest.index)
    advice: list[str] = []
    for stage, need in sorted(forecast.needs().items(), key=lambda item: -item[1]):
        if need > tracker.capacity and (row := longest.get(stage)):
            advice += filter(None, [row.advice(forecast.most_that_fits(stage, row.length))])
        if need > tracker.capacity and stage.batch_size:
            largest = forecast.most_that_fits(stage, stage.batch_size)
            advice.append(_on_the_batch(measurement, stage, largest))
    if measurement.fullest.parts["kept"] > gpu.most_needed * _WORTH_SAYING:
        advice[:] = ["the loop keeps tensors of each batch on the GPU: keep their .detach().cpu()"]
    if measurement.fullest.parts["predictions"] > gpu.most_needed * _WORTH_SAYING:
        advice.append(
            "evaluation keeps every batch's logits on the GPU: reduce them with "
            "preprocess_logits_for_metrics, or set eval_accumulation_steps"
        )
    changes = {"gradient checkpointing": forecast.with_checkpointing, "LoRA": forecast.with_lora}
    is_on = {"gradient checkpointing": observer.checkpoints, "LoRA": observer.trains_a_small_part}
    for name, need_with in changes.items():
        saving = 0 if is_on[name] else gpu.most_needed - need_with()
        if saving > gpu.most_needed * _WORTH_SAYING:
            measurement.savings[name.replace(" ", "_").lower()] = saving
            enough = "enough" if gpu.most_needed - saving <= tracker.capacity else "not enough"
            advice.append(f"{name} would save about {in_gib(saving)}, which is {enough} alone")
    if measurement.fullest.parts["weights"] > tracker.capacity * 0.8:
        advice.append("the weights alone fill it: quantise them, or shard them over more GPUs")
    if (loaded := measurement.fullest.parts["checkpoint"]) > gpu.most_needed * _WORTH_SAYING:
        advice[:] = [
            f"a loaded checkpoint holds {in_gib(loaded)} of the GPU: load it with "
            'map_location="cpu", and delete it once the model and the optimizer have it'
        ]
    words = Explanation(
        f"out of memory: the job {measurement.describe_need()}",
        [],
        "; ".join(advice) or "hold less on the GPU at once, or take a larger one",
    )
    assert gpu.peak.site is not None
    measurement.finding = finding_at(gpu.peak.site, Kind.MEMORY, "allocate", words, repaired=False)


def _on_the_batch(measurement: Measurement, stage: Stage, largest: int) -> str:
    known = measurement.largest_batch_size
    measurement.largest_batch_size = largest if known is None else known
    if largest == 0:
        return f"no batch size fits, not even {stage.option}=1"
    return f"the largest batch that fits is {stage.option}={largest}, down from {stage.batch_size}"
