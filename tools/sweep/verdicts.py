"""CUDA's answer to each question, as recorded."""

import gzip
import json
import re
from pathlib import Path

import torch

from .questions import questions

FILE = Path(__file__).with_name("verdicts.json.gz")
ABOUT_DEVICES = re.compile("device|CPU|cpu|cuda")


def load():
    return json.loads(gzip.decompress(FILE.read_bytes()))["verdicts"]


def record():
    asked = {question.key: (question, question.verdict("cuda")) for question in questions()}
    known = {}
    for key, (question, verdict) in asked.items():
        # With no kernel behind it, CUDA's host code may read garbage, and then nothing is known.
        is_garbage = question.topic == "device" and not (
            verdict.startswith("ok") or ABOUT_DEVICES.search(verdict)
        )
        if asked[question.on_one_device().key][1].startswith("ok") and not is_garbage:
            known[key] = verdict
    text = json.dumps({"torch": torch.__version__, "verdicts": known}, indent=0)
    FILE.write_bytes(gzip.compress(text.encode(), mtime=0))
    print(f"{FILE}: {len(known)} verdicts")
