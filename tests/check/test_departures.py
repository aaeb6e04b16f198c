"""An error is put down to our cuts and jumps only where it bears their marks."""

import ast
import runpy

import pytest

from trainer_plugins._check.job.departures import Departures
from trainer_plugins._check.job.later.expressions import replaced
from trainer_plugins._check.job.later.questions import Questions

AVOIDABLE, UNSURE, THE_JOBS = True, False, None
CALLBACK = """
class Callback:
    last, window, names = None, [0.0] * 5, ["loss"] * 7
    def {}(self):
        self.last = dict(loss=1)
    def on_step_end(self):
        {}
Callback().on_step_end()"""


def verdict_on(source, folder, **names):
    """Of an error after 300 steps and a jump of `step`."""
    departures = Departures(keeps_width=False, steps=300, has_cut_training=True, steps_taken={5})
    departures.on_jump("self.step")
    (folder / "train.py").write_text(f"import os\nstep = 4000\n{source}\n")
    (folder / "model-4000.pt").touch()
    with pytest.raises(Exception, match=r".") as raised:
        runpy.run_path(str(folder / "train.py"), {"folder": folder, **names})
    departure = departures.behind(raised.value, is_in_a_batch=False)
    return departure and departure.is_avoidable


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{}[step - 1000]", AVOIDABLE),
        ("{}[f'after_{step}']", AVOIDABLE),
        ("{0: 'cat'}[3]", THE_JOBS),
        ("print(step, {}['loss'])", THE_JOBS),
        ("os.remove(folder / f'model-{step - 2000}.pt')", AVOIDABLE),
        ("open(folder / 'val2017.json')", THE_JOBS),
        ("open(folder / 'samples' / f'{step}.txt', 'w')", THE_JOBS),
        ("loss = 9\nif step > 500 and loss > 5:\n    raise RuntimeError('diverged')", AVOIDABLE),
        ("if step == 4000:\n    {}.save()", THE_JOBS),
        ("best = None\nif step > 9000:\n    best = {}\nbest.items()", UNSURE),
        ("if step % 700 == 0:\n    score = 1\nprint(score)", UNSURE),
        ("best = None\nif not folder:\n    best = {}\nbest.items()", THE_JOBS),
        ("best, other = 1, None\nif step > 9000:\n    best = 2\nother.save(best)", THE_JOBS),
        ("print(socre)", THE_JOBS),
        ("rank = 1\nif rank == 0:\n    writer = 1\nwriter.close()", THE_JOBS),
        ("for n in range(3):\n    if n > 9:\n        writer = 1\nwriter.close()", UNSURE),
        ("if step > 9000:\n    open(folder / 'a.pt', 'w')\nopen(folder / 'a.pt')", UNSURE),
        ("if step > 9000:\n    open(folder / 'a.pt', 'w')\nopen(folder / 'b.pt')", THE_JOBS),
        ("if step > 9000:\n    open(str('a.pt'), 'w')\nopen(str('a.pt'))", UNSURE),
        ("log = []\nif step % 700 == 0:\n    log.append(1)\nmin(log)", UNSURE),
        ("log = {}\nif step % 700 == 0:\n    log['loss'] = 1\nlog['loss']", UNSURE),
        ("log = [1]\nif step % 700 == 0:\n    log.append(1)\nmin(log, [], key=max)", THE_JOBS),
        ("last = None\nif step % 500 == 0:\n    last = last + 1", THE_JOBS),
        (CALLBACK.format("on_evaluate", "self.last['loss']"), AVOIDABLE),
        (CALLBACK.format("on_train_begin", "self.last['loss']"), THE_JOBS),
        (CALLBACK.format("on_evaluate", "self.lats"), THE_JOBS),
        (CALLBACK.format("on_log", "assert len(self.window) == 100, 'short'"), AVOIDABLE),
        (CALLBACK.format("on_log", "assert len(self.names) == 100, 'short'"), THE_JOBS),
    ],
)
def test_an_error_is_ours_only_if_a_skipped_step_could_have_prevented_it(
    source, expected, tmp_path
):
    assert verdict_on(source, tmp_path) is expected


def test_a_failure_of_our_source_reader_is_not_the_jobs(tmp_path):
    assert verdict_on("read()", tmp_path, read=lambda: replaced(ast.Name("1 +"), {})) is AVOIDABLE
    assert verdict_on("count + 'th'", tmp_path, count=Questions().counter(1)) is THE_JOBS
