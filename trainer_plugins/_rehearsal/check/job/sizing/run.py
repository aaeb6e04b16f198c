"""Sets up one process's part of the full-size run, and posts its measurement."""

import os

from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import frames, owner_of
from trainer_plugins._core.notes import note
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import FROM_PRETRAINED, SNAPSHOT, StandIn
from trainer_plugins.simulator._interface import Tracker, Use

from ....folder import RunFolder
from ...messages import Coverage
from ..from_config import from_config_alone, without_weights
from ..rows.passes import Pass
from ..rows.reader import Rows
from ..rows.traits import SIZES
from .batches import LongestRow, longest_row
from .conclusion import conclude
from .generation import Generation
from .observer import OUTSIDE_LOOPS, Observer, Stage
from .trainers import Trainers


class FullSizeRun:
    """Builds each `from_pretrained` model as blanks, and stores what the job then holds."""

    def __init__(self, patches: Patches, tracker: Tracker, folder: RunFolder, rows: Rows) -> None:
        self._tracker, self._folder = tracker, folder
        self._observer = Observer(tracker)
        self._trainers, self._rows = Trainers(tracker, self._observer), rows
        self._longest: dict[Stage, LongestRow] = {}
        rows.on_batch.append(self._on_batch)
        self._parameters = {True: 0, False: 0}  # by whether a model of transformers holds them
        self._observer.install(patches)
        patches.enter(register_module_parameter_registration_hook(self._count))

    def stand_ins(self) -> list[StandIn]:
        parts = self._trainers, Generation(self._tracker)
        own = [StandIn(FROM_PRETRAINED, self._load), StandIn(SNAPSHOT, without_weights)]
        own += [StandIn(name, self._read) for name in ("torch:load", "safetensors.torch:load_file")]
        return [*own, *(stand_in for part in parts for stand_in in part.stand_ins())]

    def _load(self, original: Function, *args: object, **kwargs: object) -> object:
        self._rows.measures = SIZES  # the shrunk run takes the batches that are unusual otherwise
        return from_config_alone(None, original, *args, **kwargs)

    def _read(self, original: Function, /, *args: object, **kwargs: object) -> object:
        with Patches() as patches:
            patches.set(self._tracker, "default_use", Use.CHECKPOINT)
            return original(*args, **kwargs)

    def _count(self, module: object, name: str, parameter: Parameter) -> None:
        builders = [owner_of(frame) for frame in frames() if frame.f_code.co_name == "__init__"]
        # FSDP only registers a parameter again, and a lazy one has no size yet.
        if builders and builders[0] is module and not is_lazy(parameter):
            can_be_shrunk = any(hasattr(type(each), "config_class") for each in builders)
            self._parameters[can_be_shrunk] += parameter.numel()

    def _on_batch(self, current: Pass, batch: object) -> None:
        stage, size = self._observer.stage, current.first_size
        is_a_new_stage = stage.name == OUTSIDE_LOOPS or size > stage.batch_size
        if is_a_new_stage and not self._trainers.is_running:
            self._observer.begin(Stage("a loop", batch_size=size))
        if current.tail and (longest := longest_row(current)):
            self._longest[self._observer.stage] = longest

    def finish(self, coverage: Coverage) -> None:
        has_unseen_rows = coverage.has_unseen_rows or not coverage.rows
        if measurement := conclude(self._tracker, self._observer, self._longest, has_unseen_rows):
            if self._trainers.finds_its_batch_size and measurement.largest_batch_size:
                note(
                    f"the search for a batch size must go down to {measurement.largest_batch_size}"
                )
                measurement.finding = None
            measurement.can_be_shrunk = self._parameters[True] > self._parameters[False]
            self._folder.post(measurement, os.getpid())
