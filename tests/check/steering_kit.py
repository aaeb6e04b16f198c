"""Runs a loop under the steering, with no process and no torch."""

import ast
import linecache
import textwrap

from trainer_plugins._rehearsal.check.job.coverage import CoverageLog
from trainer_plugins._rehearsal.check.job.departures import Departures
from trainer_plugins._rehearsal.check.job.later.rewriting import HOOKS, rewrite
from trainer_plugins._rehearsal.check.job.later.steering import Steering
from trainer_plugins._rehearsal.check.messages import Settings
from trainer_plugins._rehearsal.folder import RunFolder

SCRIPT = """
import contextlib, itertools, types
settings = types.SimpleNamespace(start=0, end=10**9)
def wrapped(values, name=None):
    log.append("made")
    return values
def train(end=10**9):
    count, is_done, bar = 0, False, range(end)
{}
result = train()
"""


class Run:
    """Runs `body` as a function, in which `step()` is an optimizer's step."""

    def __init__(self, body, folder, *, is_steered=True, due_after=3, most=200, affords=0):
        folder = RunFolder.create(folder)
        self.steering = Steering(Departures(folder, Settings(), CoverageLog(folder)))
        self.steering.is_due = lambda: self.steps >= due_after
        self.steering.series.is_affordable = lambda: self.steps < affords
        self.steps, self.log, self._is_steered, self._most = 0, [], is_steered, most
        tree = ast.parse(source := SCRIPT.format(textwrap.indent(body, "    ")))
        linecache.cache["train.py"] = len(source), None, source.splitlines(True), "train.py"
        names = {HOOKS: self.steering, "step": self._step, "log": self.log, "note": self.log.append}
        tree = rewrite(tree, "train.py", {}) if is_steered else tree
        try:
            exec(compile(tree, "train.py", "exec"), names)
        finally:
            del linecache.cache["train.py"]
        self.result = names["result"]

    def _step(self, optimizer=None):
        self.steps += 1
        assert self.steps < self._most or not self._is_steered
        self.steering.on_step(optimizer)
