"""python -m tools.device [PART ...]: holds our claims against this machine's accelerator."""

import argparse
import concurrent.futures
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

_SECONDS = 540  # for all parts together
_IS_HOLLOW = "HOLLOW_CUDA" in os.environ or "HOLLOW_NPU" in os.environ
_MEMORY_JOBS = "sgd", "t5", "adafactor"  # each fits on any card


class Part(NamedTuple):
    """`summary` finds the lines of its output that go into the table."""

    claim: str
    arguments: str
    summary: str
    needs_cuda: bool = False


PARTS = {
    "tests": Part(
        "The `gpu` tests",
        "pytest -q -m gpu -n 2 --deselect tests/test_benchmarks.py",
        r"^FAILED \S+|^\d+ (?:passed|failed).*",
    ),
    "sweep": Part("The operator sweep", "tools.sweep repairs", r"^\d+ of \d+ calls.*"),
    "memory": Part(
        "`--gpu`'s estimate of the peak",
        f"tools.memory verify {' '.join(_MEMORY_JOBS)}",
        r"^\w+: .*",
        needs_cuda=True,
    ),
    "overhead": Part("A healthy step's time", "benchmarks --rounds 6 step", r"^step .*"),
}


def run(name, kind, deadline, logs):
    part, start = PARTS[name], time.monotonic()
    if part.needs_cuda and kind != "cuda":
        return "skipped", "`--gpu` is for CUDA", 0
    command = ["timeout", str(max(int(deadline - start), 1)), sys.executable, "-m"]
    with (path := logs / f"{name}.log").open("wb") as log:
        status = subprocess.call([*command, *part.arguments.split()], stdout=log, stderr=log)
    lines = re.findall(part.summary, path.read_text(errors="replace"), re.MULTILINE)
    details = "; ".join(" ".join(line.split()) for line in lines[-6:]).replace("|", "/")
    outcome = {0: "passed", 124: "OUT OF TIME"}.get(status, "FAILED")
    return outcome, details, time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part named {', '.join(unknown)}")
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        parser.error(f"torch {torch.__version__} sees no accelerator on this machine")
    backend, logs = getattr(torch, device.type), Path(tempfile.mkdtemp(prefix="test-device-"))
    deadline = time.monotonic() + _SECONDS

    def one(name):
        print(f"running {name}, with its log in {logs}", file=sys.stderr)
        return run(name, device.type, deadline, logs)

    results = {name: one(name) for name in names if name == "overhead"}  # alone, as it is timed
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        others = [name for name in names if name not in results]
        results |= zip(others, pool.map(one, others), strict=True)
    card = getattr(backend, "get_device_name", lambda: device.type)()
    packages = "trainer-plugins", "torch", "transformers", "accelerate", "trl"
    print(f"{backend.device_count()} x {card}{' (hollow)' * _IS_HOLLOW}", end=", ")
    print(*(f"{name} {importlib.metadata.version(name)}" for name in packages), sep=", ")
    print("\n| Claim | Result | Details | Time |\n|---|---|---|---|")
    for name in names:
        print(f"| {PARTS[name].claim} | %s | %s | %.0f s |" % results[name])
    return any(outcome.isupper() for outcome, _, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
