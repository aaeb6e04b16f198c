"""Checks each cell after `%load_ext trainer_plugins`. The kernel is both command and job."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from trainer_plugins._core.accelerators import hide_other_accelerators
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.findings.site import is_ignored
from trainer_plugins._core.notes import say_each_note_once
from trainer_plugins._core.patching import Patches

from ..folder import RunFolder
from ..launch.cleanup import workspace
from ..sandbox.effects import Withheld
from ..sandbox.start import contain_this_process
from .command.gathering import findings_in
from .job.process import CheckedProcess
from .messages import Settings

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

_patches = Patches()


class LoopStopped(KeyboardInterrupt):
    """Ends a cell whose loop has been checked. `except Exception` does not catch it."""


def _stop() -> None:
    raise LoopStopped


def load(shell: "InteractiveShell") -> None:
    folder = RunFolder.create(_patches.enter(workspace()))
    process = CheckedProcess(Settings(), folder, _stop)
    say_each_note_once(_patches)
    contain_this_process(_patches, folder, also_writable=Path(shell.profile_dir.location))
    hide_other_accelerators(_patches)
    process.start(_patches)
    rewriter = SimpleNamespace(visit=lambda tree: process.rewrite(tree, "cell"))
    shell.ast_transformers.append(rewriter)
    _patches.on_undo(shell.ast_transformers.remove, rewriter)
    counts: dict[object, int] = {}
    said: set[object] = set()

    def after_cell(result: "ExecutionResult | None") -> None:
        if result is not None and isinstance(result.error_in_exec, Exception):
            process.log.explain_fatal(result.error_in_exec)
        process.finish()
        if process.loops is not None:
            process.loops.restart()
        news = Report()
        for finding in findings_in(folder):
            if counts.get(finding._key) != finding.count and not is_ignored(finding):
                counts[finding._key] = news._add(finding).count
        if news.findings:
            print(news, flush=True)
        for withheld in set(folder.read(Withheld)) - said:
            said.add(withheld)
            print(f"trainer-plugins: note: withheld {withheld.what}", flush=True)

    shell.events.register("post_run_cell", after_cell)
    _patches.on_undo(shell.events.unregister, "post_run_cell", after_cell)
    print(
        "trainer-plugins: cells now run on a simulated GPU, for a few steps, and what they write "
        "is thrown away. Restart the kernel to train for real."
    )


def unload() -> None:
    _patches.undo()
