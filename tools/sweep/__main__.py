"""Records CUDA's verdicts, or judges the repairs or the simulator by them. See docs/testing.md."""

import argparse
import contextlib
import io
import logging
import sys
import warnings

from . import judges, kernels, placements, verdicts
from .known import KNOWN
from .questions import questions

RECORDINGS = {
    "record-verdicts": verdicts.record,
    "record-repair-rules": placements.record,
    "record-simulator-rules": kernels.record,
}


def judge(name, chosen):
    recorded = verdicts.load()
    asked = [question for question in questions(chosen) if question.key in recorded]
    with contextlib.redirect_stderr(io.StringIO()):  # a summary for each repair
        results = list(getattr(judges, name)(asked, recorded))
    faults = {
        key: f"{fault}: {key}: CUDA {recorded[key]}; {more}"
        for key, fault, more in results
        if fault
    }
    for key, text in faults.items():
        print(f"known: {key}: {KNOWN[name][key]}" if key in KNOWN[name] else text)
    print(f"{len(faults)} of {len(results)} calls disagree")
    return bool(faults.keys() - KNOWN[name].keys()) or not results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*RECORDINGS, *KNOWN])
    parser.add_argument(
        "operators", nargs="*", help="judge only these, or record only their kernels"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    if options.job in KNOWN:
        return judge(options.job, options.operators)
    RECORDINGS[options.job](*filter(None, [options.operators]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
