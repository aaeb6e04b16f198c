"""python -m tools.recipes [--resume] [--only PART] [NAME ...]: see docs/frameworks.md."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import data
from .environments import HOLLOW, Environment
from .table import RECIPES

_IMPORT = re.compile(r"import time: +(\d+) \| +\d+ \| +(\S+)\n")


class Trial:
    """One recipe in a folder of its own. Each part returns whether it holds, and what it saw."""

    def __init__(self, name, folder, flags):
        self.recipe, self.folder, self.flags = RECIPES[name], folder, flags
        self.environment, self.output = Environment(name, self.recipe.requirements), ""
        shutil.copytree(Path(__file__).with_name("jobs"), folder, dirs_exist_ok=True)
        if self.recipe.setup:
            program = self.environment.command(shlex.split(self.recipe.setup))
            self._run([self.environment.python, *program]).check_returncode()

    def _run(self, command, *, spoiled=False, **variables):
        for leftover in ("data", "out"):
            shutil.rmtree(self.folder / leftover, ignore_errors=True)
        data.write(self.folder / "data", spoiled)
        variables = self.environment.variables() | {"CUDA_VISIBLE_DEVICES": "0"} | variables
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=self.folder, env=variables, **streams)
        self.output = _IMPORT.sub("", done.stdout)
        return done

    def _check(self, flags, arguments="", **options):
        python = self.environment.python
        job = self.environment.command(shlex.split(f"{self.recipe.command} {arguments}"))
        flags = [*self.recipe.flags.split(), *flags, "--json", "report.json"]
        done = self._run(
            [python, "-m", "trainer_plugins", "check", *flags, python, *job], **options
        )
        return done, json.loads((self.folder / "report.json").read_text())

    def clean(self):
        done, report = self._check(self.flags)
        has_run = report["coverage"]["steps"] and report["coverage"]["rows"]
        return done.returncode == 0 and has_run, report["coverage"]["summary"]

    def fault(self):
        done, report = self._check([], self.recipe.fault, spoiled=True)
        problems = [finding["problem"] for finding in report["findings"]]
        is_found = any(self.recipe.says.lower() in problem.lower() for problem in problems)
        return done.returncode == 1 and is_found, " ".join(problems) or report["reason"]

    def speed(self):
        """Python times each import, so one run gives both figures."""
        before = sum(os.times()[2:4])
        done, _ = self._check(["--rows", "0"], PYTHONPROFILEIMPORTTIME="1")
        seconds, imports = sum(os.times()[2:4]) - before, _IMPORT.findall(done.stdout)
        theirs = sum(int(time) for time, name in imports if "trainer_plugins" not in name) / 1e6
        words = f"{seconds:.0f} CPU s, of which {seconds - theirs:.0f} are not its imports"
        return done.returncode == 0, words

    def callbacks(self):
        if self.recipe.with_callbacks is None:
            return True, "it takes none of transformers' callbacks"
        without, beside = (self._losses(which) for which in ("none", "ours"))
        return len(without) == 3 and without == beside, f"{without} without, {beside} with ours"

    def _losses(self, which):
        job = self.environment.command(shlex.split(self.recipe.with_callbacks))
        self._run([HOLLOW, "python", *job], CALLBACKS=which, PYTHONPATH=self.environment.packages)
        return [float(loss) for loss in re.findall(r"^LOSS ([\d.e-]+)", self.output, re.M)]


PARTS = ["clean", "fault", "speed", "callbacks"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(RECIPES)}")
parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
parser.add_argument("--resume", action="store_true", help="give the clean runs that flag")
options = parser.parse_args()
if unknown := set(options.names) - set(RECIPES):
    parser.error(f"no recipe named {', '.join(unknown)}")

failures = []
for name in options.names or RECIPES:
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(name, Path(folder), ["--resume"] if options.resume else [])
        for part in options.only or PARTS:
            holds, words = getattr(trial, part)()
            if not holds:
                failures.append(f"{name} ({part})")
                print(*trial.output.splitlines()[-40:], sep="\n", file=sys.stderr)
            print(f"{'ok  ' if holds else 'FAIL'} {name}, {part}: {words}", flush=True)
sys.exit(f"failed: {', '.join(failures)}" if failures else 0)
