"""Each judge yields (question's key, fault or "", details) for each question that it can put."""

import os
import types

import torch

from trainer_plugins import attach

from .questions import KIND


def repairs(questions, verdicts):
    """The plugin: it repairs what the device refuses, to the one-device values.

    On CUDA, whose verdicts are recorded, it also touches nothing else.
    """
    trainer = types.SimpleNamespace(args=types.SimpleNamespace(device=f"{KIND}:0"), step=None)
    trainer.step = lambda question: question.ask(KIND)
    for question in filter(_can_be_put, questions):
        try:
            expected = question.on_one_device().ask(KIND)
        except Exception:
            continue  # the device lacks this operator, or a hollow one has no values for it
        is_refused = verdicts[question.key].startswith("refused") or KIND != "cuda"
        with attach(trainer) as attachment:
            try:
                actual = trainer.step(question)
            except Exception as error:
                yield question.key, "not repaired" if is_refused else "broken", str(error)[:120]
                continue
        if is_refused:
            yield question.key, "" if _are_close(actual, expected) else "wrong value", ""
        else:
            yield question.key, "needless repair" if attachment.report.repairs else "", ""


def _can_be_put(question):
    """Only CUDA's host code is known to check a mix of two devices."""
    is_mixed = set(question.places) != {"0"} if KIND == "cuda" else "h" in question.places
    has_the_device = "1" not in question.places or torch.accelerator.device_count() > 1
    is_stood_in = "HOLLOW_NPU" in os.environ and "dot_product_attention" in question.name
    return question.topic == "device" and is_mixed and has_the_device and not is_stood_in


def _are_close(actual, expected):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)
    except AssertionError:
        return False
    return True


def simulator(questions, verdicts):
    """The simulator: it refuses what CUDA refused, and otherwise gives the same dtype."""
    from trainer_plugins.simulator import simulate

    with simulate() as device:
        for question in questions:
            cuda, ours = verdicts[question.key], question.verdict(device.type)
            if cuda.startswith("refused"):
                fault = "" if ours.startswith("refused") else "missed"
            elif ours.startswith("refused"):
                fault = "false alarm"
            else:
                fault = "" if ours == cuda else "other dtype"
            yield question.key, fault, f"simulator {ours}"
