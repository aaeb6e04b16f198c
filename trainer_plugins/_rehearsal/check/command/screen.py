"""Shows the user the progress of a check while the job runs."""

import shutil
import sys
import time

from trainer_plugins._core.findings.finding import counted
from trainer_plugins._core.notes import tell

from ...folder import RunFolder
from ...launch.processes import Output
from ..messages import Coverage
from .gathering import findings_in

_REPORT_SECONDS = 5  # between two lines of progress, among the job's output


class Screen:
    """Shows what the check is doing. With `Output.HIDDEN`, one line replaces the job's output."""

    def __init__(self, output: Output) -> None:
        self.output, self._doing, self._start = output, "checking", time.monotonic()
        self._next_report = 0.0

    def announce(self, doing: str) -> None:
        self._doing = doing
        if self.output is not Output.HIDDEN:
            tell(doing)

    def show_progress(self, folder: RunFolder, coverage: Coverage) -> None:
        if self.output is Output.HIDDEN:
            found = counted(len({finding._key for finding in findings_in(folder)}), "finding")
            so_far = f"{time.monotonic() - self._start:.0f} s, {counted(coverage.steps, 'step')}"
            if coverage.rows_being_read:
                so_far += f", reading row {coverage.rows_being_read:,}"
            line = f"trainer-plugins: {so_far}, {found}: {self._doing}"
            self._draw(line[: shutil.get_terminal_size().columns - 1])

        elif coverage.rows_being_read and time.monotonic() > self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            tell(f"reading row {coverage.rows_being_read:,}")

    def clear(self) -> None:
        if self.output is Output.HIDDEN:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
