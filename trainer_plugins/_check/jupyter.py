"""`%load_ext trainer_plugins`: checks each cell as it runs."""

from typing import Any

from .._base.accelerators import hide_other_accelerators
from .._base.notes import say_each_note_once
from .._base.patching import Patches
from .._findings.report import Report
from .._launch.containment import contain
from .._launch.keeper import workspace
from .._launch.member import Member
from .faults.log import stored_findings
from .job import DEFAULT_DEVICES, CheckedProcess, Settings
from .verdict import is_ignored

_patches = Patches()


class LoopStopped(KeyboardInterrupt):
    """Ends a cell whose loop has been checked. `except Exception` does not catch it."""


def _stop() -> None:
    raise LoopStopped


def load(shell: Any) -> None:
    (directory := _patches.enter(workspace()) / "check").mkdir()
    process = CheckedProcess(Settings(), Member(directory, False, None, DEFAULT_DEVICES), _stop)
    say_each_note_once(_patches)
    contain(_patches, directory, allow_writes=False)
    hide_other_accelerators(_patches)
    process.start(_patches)
    counts: dict[tuple[Any, ...], int] = {}

    def after_cell(result: Any) -> None:
        if result is not None and isinstance(result.error_in_exec, Exception):
            process.log.explain_fatal(result.error_in_exec)
        process.finish()
        process.loops.restart()
        news = Report()
        for finding in stored_findings(directory):
            if counts.get(finding._key) != finding.count and not is_ignored(finding):
                counts[finding._key] = news._add(finding).count
        if news.findings:
            print(news, flush=True)

    shell.events.register("post_run_cell", after_cell)
    _patches.on_undo(shell.events.unregister, "post_run_cell", after_cell)
    print(
        "trainer-plugins: cells now run on a simulated GPU, for a few steps, and keep no weights. "
        "Restart the kernel to train for real."
    )


def unload() -> None:
    _patches.undo()
