"""Sends a trainer's findings to the log, to a file in output_dir, and to a last summary."""

import logging
import sys
import warnings
from pathlib import Path

from ..ranks import rank
from .finding import Finding, counted
from .report import Report


class Reporter:
    """Tells the user of a report's findings, as they occur and at the end of a run."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.directory: Path | None = None
        self._announced = self._saved = self._summarised = 0
        self._has_warned = False
        self.is_silent = False

    def announce(self, finding: Finding) -> None:
        if self.is_silent:
            return
        if finding.repaired:  # else the error shows it
            logging.getLogger("trainer_plugins").warning("%s", finding)
        # Now, since a job that is killed never reaches its summary. Each save writes all findings,
        # so past the first dozens they are saved in growing batches.
        self._announced += 1
        if self._announced <= 32 or self._announced >= 1.25 * self._saved:
            self._saved = self._announced
            self._save()

    def summarise(self) -> None:
        """Store and print the counts, if anything has happened since the last time."""
        findings = self._report.findings
        total = sum(finding.count for finding in findings)
        is_news, self._summarised = total != self._summarised, total
        if not is_news or self.is_silent:
            return
        path = self._save()
        lines = [
            f"trainer-plugins: {counted(len(findings), 'device mismatch', 'es')}, "
            f"{counted(self._report.repairs, 'repair')}",
            *(f"  {finding._summary()}" for finding in findings),
            *([f"  Details and fixes: {path}"] if path else []),
        ]
        print("\n".join(lines), file=sys.stderr, flush=True)

    def _save(self) -> Path | None:
        if self.directory is None:
            return None
        suffix = f".rank{rank()}" if rank() > 0 else ""
        path = self.directory / f"device_report{suffix}.json"
        try:
            self._report.save(path)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"trainer-plugins could not write {path}: {error}. Training goes on; the "
                    "findings are in the log and in `.report`.",
                    stacklevel=2,
                )
            return None
        return path
