"""What the plugin adds to a training step."""

import contextlib
import functools
import gc
import io
import itertools
import logging
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import torch
import transformers

import trainer_plugins
from trainer_plugins import attach
from trainer_plugins._placement.trainers.runner import Runner
from trainer_plugins.simulator import counts, simulate

from .models import with_own_mlps
from .timing import duration, interleave, ratio

PACKAGE = str(Path(trainer_plugins.__file__).parent)
WARM_UP, STEPS = 2, 8
_output = tempfile.TemporaryDirectory()
logging.getLogger("trainer_plugins").disabled = True


class AfterEachStep(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        self.action(state.global_step)


def _llama(layers=24):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


def _trainer(model, cls=transformers.Trainer, steps=STEPS):
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (64, 8))]
    settings = {"per_device_train_batch_size": 2, "max_steps": steps, "disable_tqdm": True}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "report_to": "none"}
    args = transformers.TrainingArguments(_output.name, dataloader_pin_memory=False, **settings)
    args._n_gpu = min(args.n_gpu, 1)
    return cls(model, args, train_dataset=data)


def _train(trainer, after_each_step, with_plugin):
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        # On a CPU the plugin would step aside altogether, which would measure nothing.
        stack.enter_context(mock.patch.object(Runner, "_is_needed", staticmethod(bool)))
        if with_plugin:
            stack.enter_context(attach(trainer))
        trainer.add_callback(AfterEachStep(after_each_step))
        trainer.optimizer = trainer.lr_scheduler = None  # or each run wraps the last one's
        trainer.train()
        trainer.remove_callback(AfterEachStep)


def _steady_step(trainer, with_plugin):
    stamps, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)  # at these sizes more would add only noise
    _train(trainer, lambda step: stamps.append(time.perf_counter()), with_plugin)
    torch.set_num_threads(threads)
    return min(b - a for a, b in itertools.pairwise(stamps[WARM_UP - 1 :]))


def _calls(model):
    calls = []

    def count(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(None)

    _train(_trainer(model), lambda step: sys.setprofile(count if step == WARM_UP else None), True)
    return len(calls)


def _overhead(model, rounds):
    trainer = _trainer(model)
    ours, stock = interleave(
        [lambda: _steady_step(trainer, True), lambda: _steady_step(trainer, False)], rounds
    )
    return f"{ratio(ours, stock)} of a {duration(stock)} step on {trainer.args.device}"


def healthy_step(rounds):
    yield _overhead(_llama(), rounds)
    yield f"calls into the package: {_calls(_llama(2))} with 2 layers, {_calls(_llama())} with 24"


def user_layers(rounds):
    yield f"a user's MLP in each layer: {_overhead(with_own_mlps(_llama()), rounds)}"
    few, many = (_calls(with_own_mlps(_llama(layers))) for layers in (2, 24))
    yield f"calls into the package: {few} with 2 layers, {many} with 24"


class Weighted(transformers.Trainer):
    is_fixed = False

    def compute_loss(self, model, inputs, **kwargs):
        logps = model(inputs["input_ids"])[0].log_softmax(-1)[..., 0].cpu()
        weights = inputs["labels"] / 128
        if self.is_fixed:
            logps = logps.to(weights.device)
        return (-logps * weights).mean()


def _accelerator():
    return contextlib.nullcontext() if torch.cuda.is_available() else simulate()


def repaired_step(rounds):
    def run(is_fixed):
        trainer.is_fixed = is_fixed
        counts.reset()
        seconds = _steady_step(trainer, with_plugin=not is_fixed)
        copies[is_fixed] = counts.copies
        return seconds

    copies = {}
    with _accelerator():
        trainer = _trainer(_llama(), Weighted, steps=WARM_UP + 2)
        repaired, fixed = interleave([lambda: run(False), lambda: run(True)], rounds)
        by_hand = f"the {duration(fixed)} step fixed by hand"
        yield f"{ratio(repaired, fixed)} of {by_hand}, on {trainer.args.device}"
        if not torch.cuda.is_available():
            yield f"copies in a run: {copies[False]} repaired, {copies[True]} fixed by hand"


class Scaled(torch.nn.Module):
    def __init__(self, inner, device):
        super().__init__()
        self.inner, self.scale = inner, torch.ones(64, device=device)

    def forward(self, x):
        return self.inner(x) * self.scale


def compiled(rounds):
    """The first step of a compiled model, with a mismatch after its last layer."""

    def first_step(is_fixed, with_plugin):
        torch.compiler.reset()
        trainer = _trainer(model := _llama(4), steps=1)
        model.model.norm = Scaled(model.model.norm, trainer.args.device if is_fixed else "cpu")
        model.compile(backend="eager")  # the time is Dynamo's alone
        started = time.process_time()
        _train(trainer, lambda step: None, with_plugin)
        return time.process_time() - started

    with _accelerator():
        cases = (False, True), (True, True), (True, False)
        contenders = [functools.partial(first_step, *case) for case in cases]
        repaired, healthy, alone = interleave(contenders, rounds)
    yield f"with a mismatch: {ratio(repaired, alone)} of {duration(alone)} fixed, with no plugin"
    yield f"with none: {ratio(healthy, alone)}"


class Table(torch.nn.Embedding):
    def forward(self, input_ids, labels=None):
        return (super().forward(input_ids),)


def memory(rounds):
    def measure(step):
        if step in (1_000, 10_000):
            gc.collect()
            sys._clear_type_cache()  # it holds attribute names, up to a fixed number
            only_ours = [
                tracemalloc.Filter(True, f"{PACKAGE}/*"),
                tracemalloc.Filter(False, f"{PACKAGE}/simulator/*"),
            ]
            held = sum(
                trace.size for trace in tracemalloc.take_snapshot().filter_traces(only_ours).traces
            )
            trainer._device_placement.report.save(report := Path(_output.name, "report.json"))
            lines.append(
                f"after {step:,} repaired steps: {held:,} bytes held, "
                f"a report of {report.stat().st_size} bytes"
            )

    lines = []
    with _accelerator():
        trainer = _trainer(Table(128, 2), Weighted, steps=10_000)
        tracemalloc.start()
        _train(trainer, measure, with_plugin=True)
        tracemalloc.stop()
    return lines
