"""Parts of `check` that are plain functions. No process is started."""

import dataclasses
import io
import json
import math
import os
import runpy
import time
from types import ModuleType, SimpleNamespace

import numpy
import pytest
import torch
import transformers

import kit
from trainer_plugins._cli import main
from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.findings.finding import Finding
from trainer_plugins._core.findings.ledger import AS_CUDA, rename_devices
from trainer_plugins._core.findings.report import Report
from trainer_plugins._rehearsal.check.command import fixing, source_files, wording
from trainer_plugins._rehearsal.check.command.verdict import Verdict
from trainer_plugins._rehearsal.check.job import crashes, from_config, lightning, shrink
from trainer_plugins._rehearsal.check.job.faults import diagnose
from trainer_plugins._rehearsal.check.job.faults.evidence import Evidence
from trainer_plugins._rehearsal.check.job.later import checkpoints
from trainer_plugins._rehearsal.check.job.later.reading import is_ready_for_the_end, length_in
from trainer_plugins._rehearsal.check.messages import LOSSES, Coverage, Numbers, Sample
from trainer_plugins._rehearsal.cut import evaluation, trackers
from trainer_plugins._rehearsal.failures import Cause, Failure, failure_of
from trainer_plugins.simulator import simulate


def with_edits(*edits):
    found = Finding("operation", edits[0].file, 2, "mul", 1, "", "", "main", "")
    return dataclasses.replace(found, edits=list(edits))


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "train.py").write_text("a = 1\nb = 2\n")
    time.sleep(0.02)  # A file's time is coarser than the clock.
    return path


def edit_of(script, line, text):
    return Edit(str(script), line, 4, line, 5, text, safe=True)


def verdict(findings=(), failure=None, loss=1.0):
    report = Report()
    for finding in findings:
        report._add(finding)
    return Verdict(report, failure, numbers=Numbers({(LOSSES, 0, ""): [Sample(0, loss, loss)]}))


def test_an_edit_that_breaks_the_file_or_overlaps_another_is_left_out(script):
    edits = edit_of(script, 1, "("), edit_of(script, 2, "3"), edit_of(script, 2, "4")
    said = []
    change = fixing.plan_change(list(map(with_edits, edits)), time.time(), said.append)
    assert change.new == {script: b"a = 1\nb = 3\n"}
    assert [words.partition(":")[0] for words in said] == ["not changed"]


def test_a_file_of_an_installed_package_is_not_edited():
    said, edit = [], Edit(torch.__file__, 1, 0, 1, 0, "x", safe=True)
    assert not fixing.plan_change([with_edits(edit)], time.time(), said.append).new
    assert "it is in an installed package" in said[0]


@pytest.mark.parametrize(
    ("trial", "words"),
    [
        (lambda script: verdict(failure=Failure(Cause.INTERRUPT, "")), "checking again"),
        (
            lambda script: verdict(failure=Failure(Cause.ERROR, "", lines=((str(script), 1),))),
            "undone, since it did not end the finding",
        ),
        (lambda script: verdict(loss=2.0), "undone, since it changed the numbers"),
        (lambda script: script.write_text("a = 1\nb = 2 \n") and verdict(), "changed meanwhile"),
    ],
)
def test_an_edit_that_is_not_proved_is_not_written(script, trial, words):
    said, found = [], with_edits(edit_of(script, 1, "7"))
    result = fixing.fix(lambda edited: trial(script) if edited else verdict([found]), said.append)
    assert (result.report.findings, "7" in script.read_text()) == ([found], False)
    assert words in said[-1]


def test_a_job_whose_numbers_vary_gets_only_the_edit_on_its_faulty_line(script):
    away = dataclasses.replace(edit_of(script, 1, "7"), fallback=edit_of(script, 2, "8"))
    losses, said = iter(range(1, 99)), []

    def run(edited):
        return verdict([] if edited else [with_edits(away)], loss=next(losses))

    fixing.fix(run, said.append)
    assert script.read_text() == "a = 1\nb = 8\n"
    assert any("differ from run to run" in words for words in said)


def test_a_timed_line_of_a_notebook_is_not_edited(tmp_path):
    content = json.dumps({"cells": [{"source": ["%time a = 1"]}]}).encode()
    with pytest.raises(ValueError, match="%time"):
        source_files.edited(tmp_path / "a.ipynb", content, [edit_of("a.ipynb cell 1", 1, "2")])


def test_bad_arguments_are_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["check", "--rows", "many", "train.py"])
    (tmp_path / "file").touch()
    assert (main(["check"]), main(["check", "--json", str(tmp_path / "file/report")])) == (2, 2)
    said = capsys.readouterr().err
    assert all(w in said for w in ("neither a count", "check needs a script", "cannot write"))


def test_a_stream_that_was_not_read_to_its_end_has_no_total():
    ran = Verdict(Report(), None, Coverage(rows=1200))
    assert "1,200 rows of an unknown number" in wording.coverage(ran)


def test_a_metric_that_cannot_be_saved_is_named(tmp_path):
    state = transformers.TrainerState(log_history=[{"loss": 1.0, "matrix": numpy.eye(2)}])
    with pytest.raises(TypeError) as raised:
        state.save_to_json(tmp_path / "state.json")
    found = crashes.as_finding(Evidence(raised.value, str(raised.value), None))
    assert found.problem.startswith("the metric matrix cannot be saved")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, y: torch.nn.functional.binary_cross_entropy(x + 2, x), "give it probabilities"),
        (lambda x, y: x.gather(0, y), "-100 marks an ignored label"),
    ],
)
def test_a_device_side_assert_gets_its_usual_cause(simulated_device, call, words):
    tensors = [torch.ones(2).to(simulated_device), torch.tensor([0, -100]).to(simulated_device)]
    with pytest.raises(RuntimeError) as raised:
        call(*tensors)
    assert words in diagnose(Evidence(raised.value, str(raised.value), tensors))[1].fix


def test_a_snapshot_of_a_model_leaves_out_its_weights():
    ignored = from_config.without_weights(dict, ignore_patterns="*.md")["ignore_patterns"]
    assert ignored[:2] == ["*.md", "model*.safetensors"]
    assert from_config.without_weights(dict, repo_type="dataset") == {"repo_type": "dataset"}


def test_each_part_of_a_config_shrinks_and_rope_tables_keep_their_head_size():
    config = transformers.Qwen2VLConfig()
    text, head = config.text_config, config.text_config.hidden_size // 64
    text.rope_parameters = {"mrope_section": [16, 24, 24]}
    shrink.shrink_config(config)
    assert (text.num_attention_heads, text.hidden_size) == (2, 2 * head)
    assert config.vision_config.embed_dim == 64


def test_a_size_is_known_by_transformers_alias_and_only_in_a_transformer():
    text, convolutional = transformers.XLMConfig(), transformers.EfficientNetConfig()
    for config in (text, convolutional):
        shrink.shrink_config(config)
    assert (text.emb_dim, convolutional.hidden_dim) == (64, 2560)


def test_a_shrunk_model_stops_generating():
    model, prompt = kit.llama(eos_token_id=None), torch.ones(1, 3, dtype=torch.long)
    output = shrink._generate(type(model).generate, model, prompt, max_new_tokens=500)
    assert output.shape == (1, 3 + shrink.NEW_TOKENS)


def test_grpos_capped_batches_still_divide_by_its_generations():
    trl = pytest.importorskip("trl")
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    args = kit.arguments(kit.CPU, trl.GRPOConfig, num_generations=8, **sizes)
    shrink.cap_arguments(args)
    args.__post_init__()
    assert (args.num_generations, args.generation_batch_size) == (2, 4)


def test_checkpoints_of_the_best_model_are_counted():
    best = {"save_strategy": "best", "eval_strategy": "steps", "load_best_model_at_end": True}
    args = SimpleNamespace(**best, save_steps=500, eval_steps=10)
    assert (checkpoints.saves_in(args, 95), checkpoints.most_kept(args, 10, 1)) == (10, 3)


def test_lightnings_evaluation_reaches_as_far_as_its_stage_does():
    counts = {"num_val_batches": [7, 9], "num_test_batches": [4], "num_predict_batches": []}
    for stage, reach in {"validate": 7, "test": 4, "predict": math.inf, "sanity": 2}.items():
        state = {"training": False, "state": SimpleNamespace(stage=stage)}
        trainer = SimpleNamespace(**counts, **state, num_sanity_val_batches=[2])
        assert lightning.reach_of(trainer) == reach


@pytest.mark.parametrize(
    ("source", "length"),
    [("trange(n)", 9), ("zip(rows, range(n))", 3), ("stream", math.inf), ("load()", math.inf)],
)
def test_the_length_of_a_loop_is_computed_without_running_the_users_code(source, length):
    assert length_in(source, {"n": 9, "rows": "abc", "stream": iter("abc")}) == length


def test_a_reader_is_ready_for_the_end_if_it_catches_it():
    answers = iter(is_ready_for_the_end, None)
    assert next(answers) is False
    try:
        assert next(answers) is True
    except StopIteration:
        pytest.fail("no answer")


@pytest.mark.parametrize(("word", "is_ready"), [("return", True), ("yield", False)])
def test_a_librarys_generator_cannot_pass_the_end_on(word, is_ready, tmp_path):
    (path := tmp_path / "site-packages/loaders/endless.py").parent.mkdir(parents=True)
    path.write_text(f"def read(answers):\n    {word} next(answers)\n")
    answer = runpy.run_path(str(path))["read"](iter(is_ready_for_the_end, None))
    assert (next(answer) if word == "yield" else answer) is is_ready


def test_results_are_repeated_to_the_size_of_the_set_in_any_container():
    filled = evaluation._with_rows({"a": (numpy.arange(2), None)}, 5)
    assert filled["a"][0].tolist() == [0, 1, 0, 1, 0]
    assert evaluation._with_batches(3, ["x", "y"], 5) == ["x", "y", "x"]


def test_a_metric_that_fails_on_the_first_rows_of_a_huge_set_is_reported(monkeypatch):
    def compute(prediction):
        raise ValueError(len(prediction.predictions))

    monkeypatch.setattr(evaluation, "_MAX_REPEATED_BYTES", 8)
    trainer, errors = SimpleNamespace(args=SimpleNamespace(metric_for_best_model="eval_f1")), []
    prediction = transformers.EvalPrediction(numpy.ones((4, 2)), numpy.ones(4))
    assert evaluation._metrics(trainer, compute, errors.append, 99, prediction) == {"f1": 0.0}
    assert [error.args for error in errors] == [(1,)]


def test_a_trainer_evaluates_only_the_first_batches_and_ends_its_metric_there():
    def metric(prediction, compute_result):
        calls.append(compute_result)
        return {}

    calls, trainer = [], kit.trainer(kit.CPU, batch_eval_metrics=True)
    trainer.compute_metrics = metric
    trainer.evaluation_loop(evaluation.FirstBatches(trainer.get_eval_dataloader(), 3), "")
    assert calls == [False, False, True]


@pytest.mark.parametrize("name", ["gptj", "codegen", "swin", "mamba2", "trocr", "kimi_linear"])
def test_sizes_that_depend_on_the_width_still_fit_in_a_shrunk_model(name):
    config = transformers.AutoConfig.for_model(name, vocab_size=9, pad_token_id=0)
    inputs = {"input_ids": torch.ones(1, 4, dtype=torch.long)}
    if name == "swin":
        inputs = {"pixel_values": torch.ones(1, 3, 224, 224)}
    elif name == "trocr":
        config.cross_attention_hidden_size = config.d_model
        inputs["encoder_hidden_states"] = torch.ones(1, 4, 64)
    shrink.shrink_config(config), shrink._drop_layers(config)
    kind = transformers.AutoModel if name == "swin" else transformers.AutoModelForCausalLM
    assert kind.from_config(config)(**inputs)[0].isfinite().all()


@pytest.mark.parametrize("ask", [input, lambda: os.get_terminal_size(os.pipe()[0])])
def test_a_missing_terminal_is_not_the_jobs_fault(ask, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    with pytest.raises((EOFError, OSError)) as raised:
        ask()
    assert crashes.is_about_this_machine(raised.value, has_learnt=True)
    assert not crashes.is_about_this_machine(EOFError("Ran out of input"), has_learnt=True)


def test_only_code_that_holds_a_tracker_can_miss_it(monkeypatch):
    monkeypatch.setattr(trackers, "_turned_off", set())
    trackers.turn_off(SimpleNamespace(report_to=["mlflow", "tensorboard"]))
    writer = transformers.integrations.TensorBoardCallback
    assert trackers.missed_by([{"mlflow": "mlflow", "torch": torch}]) == []
    assert trackers.missed_by([{"a": ModuleType("mlflow")}, {"b": writer}]) == [
        "mlflow",
        "tensorboard",
    ]


def test_an_error_reads_as_it_would_on_cuda():
    with simulate(as_cuda=True):
        result = torch.ones(2, device="cuda", requires_grad=True).exp().add_(1)
        with pytest.raises(RuntimeError, match="inplace") as raised:
            result.sum().backward()
    details = rename_devices(failure_of(raised.value).details, AS_CUDA)
    assert "[torch.cuda.FloatTensor [2]]" in details
    assert ("handle_torch_function" in details, details.count("_tensor.py")) == (False, 1)
