"""Each judge yields (question's key, fault or "", details) for each question that it can put."""

import types

import torch

from trainer_plugins import attach


def repairs(questions, verdicts):
    """The plugin on CUDA: it repairs what was refused, to the one-device values, and no more."""
    trainer = types.SimpleNamespace(args=types.SimpleNamespace(device="cuda:0"), step=None)
    trainer.step = lambda question: question.ask("cuda")
    for question in questions:
        if question.topic != "device" or set(question.places) == {"0"}:
            continue
        try:
            expected = question.on_one_device().ask("cuda")
        except RuntimeError:
            continue  # hollow CUDA has no values for this operator
        is_refused = verdicts[question.key].startswith("refused")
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
