"""Runs a job once, and puts its processes' results together."""

import dataclasses
import enum
import functools
import re
from pathlib import Path

from .._base.notes import stored_notes
from .._findings.finding import RANK_GONE, Finding, Kind, counted
from .._findings.report import Report
from .._findings.site import source_line
from .._launch.command_line import CommandLine
from .._launch.containment.overlay import describe_diverted, diverted_paths
from .._launch.coverage import Coverage, stored_coverage
from .._launch.member import Member
from .._launch.processes import Failure, launch
from .faults import hang
from .faults.log import stored_findings
from .job import DEFAULT_DEVICES, Settings, join
from .sizing.measurement import Measurement

_IGNORE = re.compile(r"""#\s*trainer-plugins:\s*ignore\b[^"']*$""")
_NOTHING_RAN = (
    "nothing ran on the device, so nothing was checked. Does the script train, and without "
    "use_cpu=True?"
)


class Status(enum.IntEnum):
    """The exit statuses of `check`."""

    CLEAN = 0
    FOUND = 1
    UNCHECKED = 2


@dataclasses.dataclass
class Verdict:
    """What was found, why the job did not finish if it did not, and how much of it ran."""

    report: Report
    failure: Failure | None
    coverage: Coverage = dataclasses.field(default_factory=Coverage)
    notes: list[str] = dataclasses.field(default_factory=list)
    stand_ins: list[str] = dataclasses.field(default_factory=list)
    diverted: list[str] = dataclasses.field(default_factory=list)
    late_notes: list[str] = dataclasses.field(
        default_factory=list
    )  # those that no process has said
    memory: Measurement | None = None

    @property
    def status(self) -> Status:
        if self.failure is not None and not self.failure.is_finding:
            return Status.UNCHECKED
        return Status.FOUND if self.report.findings else Status.CLEAN

    def describe_coverage(self) -> str:
        ran = self.coverage
        steps = counted(ran.steps, "step")
        if ran.planned_steps >= ran.steps > 0:
            steps = f"{ran.steps:,} of {ran.planned_steps:,} steps"
        facts = [steps, counted(ran.ranks, "rank"), *["shrunk"] * ran.shrunk]
        facts += [f"{'' if getattr(ran, n) else 'not '}{n}" for n in ("evaluated", "resumed")]
        parts = [
            ", ".join(facts),
            *["nothing after the endless loop"] * ran.stopped,
            "memory at full size" if self.memory else "memory not checked",
        ]
        if self.stand_ins:
            parts.append(f"{', '.join(self.stand_ins)} stood in")
        flags = {
            "--steps N": ran.steps < ran.planned_steps or ran.cut or ran.stopped,
            "--ranks 2": ran.ranks == 1,
            "no --shrink": ran.shrunk and not self.memory,
        }
        more = ", ".join(flag for flag, helps in flags.items() if helps)
        return "; ".join(parts) + (f". For more: {more}" if more else "")

    def save(self, path: Path) -> None:
        coverage = dataclasses.asdict(self.coverage)
        coverage |= {
            "stand_ins": self.stand_ins,
            "diverted": self.diverted,
            "summary": self.describe_coverage(),
        }
        self.report._save(
            path,
            status=self.status.name.lower(),
            reason=self.failure and self.failure.message,
            coverage=coverage,
            notes=[*self.notes, *self.late_notes],
            **{"memory": self.memory.as_json()} if self.memory else {},
        )


def run_job(command: CommandLine, settings: Settings, directory: Path, timeout: float) -> Verdict:
    directory.mkdir(exist_ok=True)
    devices = settings.devices or DEFAULT_DEVICES
    member = Member(
        directory, settings.allow_writes, settings.ranks, devices, settings.is_full_size
    )
    deadlock: list[Finding] = []

    def is_over() -> bool:
        deadlock[:] = hang.deadlock(directory)
        return bool(deadlock) or stored_coverage(directory).stopped

    words = command.words(directory, settings.ranks)
    failure = launch(words, functools.partial(join, settings, member), directory, timeout, is_over)
    if deadlock:
        failure = Failure("the run was ended there", is_finding=True)
    return _gather(directory, failure, deadlock, settings)


def _gather(
    directory: Path, failure: Failure | None, deadlock: list[Finding], settings: Settings
) -> Verdict:
    coverage, notes = stored_coverage(directory), stored_notes(directory)
    if coverage.stopped and failure is not None and failure.is_consequence:
        failure = None  # the other ranks have missed the one that we stopped
    findings = [*stored_findings(directory), *deadlock]
    if failure is None or not failure.is_consequence:  # else a rank has gone for no other reason
        findings = [
            f for f in findings if f.operation != RANK_GONE or not (failure or coverage.stopped)
        ]
    report, ignored = Report(), Report()
    for finding in findings:
        (ignored if is_ignored(finding) else report)._add(finding)
    is_fatal = any(not f.repaired and f.kind != Kind.GENERATOR for f in report.findings)
    if failure is not None and failure.message.endswith("exited with status 1") and is_fatal:
        # Hydra and the like print the error themselves, and exit.
        failure = Failure(f"{failure.message}, so there may be more", is_finding=True)
    if failure is not None and failure.is_finding and not report.findings:
        failure = Failure(
            "the run stopped at a finding that is ignored, and that cannot be repaired"
        )
    if failure is None and not (findings or coverage.used_device):
        failure = Failure(_NOTHING_RAN)
    verdict = Verdict(report, failure, coverage, [note.message for note in notes])
    verdict.stand_ins = list(dict.fromkeys(note.stand_in for note in notes if note.stand_in))
    verdict.diverted = diverted_paths(directory)
    if verdict.diverted:
        verdict.late_notes.append(describe_diverted(verdict.diverted))
    if ignored.findings:
        verdict.late_notes.append(
            f"{counted(len(ignored.findings), 'finding')} ignored by a comment"
        )
    if failure is not None and "raised" in failure.message:
        verdict.late_notes += _our_doings(failure, verdict, settings)
    return verdict


def is_ignored(finding: Finding) -> bool:
    caller = source_line(finding.user_file, finding.user_line or 0) if finding.user_file else ""
    return any(map(_IGNORE.search, (finding.source, caller)))


def _our_doings(failure: Failure, verdict: Verdict, settings: Settings) -> list[str]:
    ran, wider = verdict.coverage, "" if settings.keep_width else "--keep-width, or "
    causes = {
        f"--shrink, which changes sizes and values: try {wider}without it": ran.shrunk,
        "--steps, which cuts the run short: try more": ran.cut or 0 < ran.steps < ran.planned_steps,
        "the diverted writes, which not every program sees: --allow-writes makes them real": bool(
            verdict.diverted
            and re.search("No such file|not found|not exist|OSError", failure.details)
        ),
    }
    return [
        f"the error may come from {cause}" for cause, is_possible in causes.items() if is_possible
    ]
