"""The plugin comes off cleanly, and survives what goes wrong around it."""

import copy
import errno
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import kit
from kit import EachStep, Scaled, Weighted, in_a_thread
from trainer_plugins import (
    DeviceMismatchError,
    DevicePlacementCallback,
    DevicePlacementConfig,
    attach,
)


def own_attributes(trainer):
    holders = (trainer, trainer.accelerator, trainer.callback_handler, *trainer.model.modules())
    return [
        {
            name
            for name, value in vars(holder).items()
            if "trainer_plugins" in type(value).__module__
        }
        for holder in holders
    ]


def assert_inert(trainer):
    assert not any(own_attributes(trainer))
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        trainer.train()


def test_detach_undoes_every_patch(device):
    trainer = kit.trainer(device, cls=Weighted)
    with attach(trainer) as plugin:
        trainer.train()
        assert any(own_attributes(trainer))
    plugin.detach()
    assert_inert(trainer)
    assert plugin.report.repairs == 3


@pytest.mark.parametrize(
    "remove",
    [
        lambda trainer, callback: trainer.remove_callback(callback),
        lambda trainer, callback: trainer.pop_callback(DevicePlacementCallback),
        lambda trainer, callback: (
            trainer.callback_handler.callbacks.remove(callback),
            trainer.evaluate([]),
        ),
    ],
)
def test_a_removed_callback_is_inert_and_can_come_back(remove, device):
    callback = DevicePlacementCallback()
    trainer = kit.trainer(device, cls=Weighted, callbacks=[callback])
    remove(trainer, callback)
    assert_inert(trainer)
    trainer.add_callback(callback)
    assert kit.trained(trainer)


def test_a_callback_removed_in_mid_run_repairs_no_more(device):
    callback = DevicePlacementCallback()
    remover = EachStep(lambda model, step: trainer.remove_callback(callback))
    trainer = kit.trainer(device, cls=Weighted, callbacks=[callback, remover])
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        trainer.train()
    assert callback.report.repairs == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_crash_inside_a_trusted_model_leaves_a_summary_and_no_mode(
    error, device, capsys, monkeypatch
):
    def crash(*args):
        raise error

    late = EachStep(
        lambda model, step: step == 2 and monkeypatch.setattr(nn.Linear, "forward", crash)
    )
    trainer = kit.trainer(device, cls=Weighted, callbacks=[DevicePlacementCallback(), late])
    with pytest.raises(error):
        trainer.train()
    assert not torch.overrides._get_current_function_mode_stack()
    assert not any(own_attributes(trainer)[3:])
    assert "1 device mismatch, 2 repairs" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_training_goes_on_when_the_report_cannot_be_written(fault, device, monkeypatch):
    def fill_the_disk(path, text, **kwargs):
        path.write_bytes(b"{")
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = kit.trainer(device, cls=Weighted, callbacks=[DevicePlacementCallback()])
    output = Path(trainer.args.output_dir)
    if fault == "full":
        monkeypatch.setattr(Path, "write_text", fill_the_disk)
    else:
        (output / "device_report.json").mkdir()
    with pytest.warns(UserWarning, match="could not write") as caught:
        trainer.train()
    assert sum("could not write" in str(warning.message) for warning in caught) == 1
    assert trainer.state.global_step == 3
    assert not any(path.is_file() for path in output.iterdir())


def test_two_trainers_keep_their_own_findings_even_when_nested(device):
    inner_callback, outer_callback = DevicePlacementCallback(), DevicePlacementCallback(strict=True)
    inner = kit.trainer(device, cls=Weighted, data=kit.examples(2), callbacks=[inner_callback])
    nested = EachStep(lambda model, step: inner.evaluate())
    kit.trainer(device, callbacks=[outer_callback, nested]).train()
    assert (inner_callback.report.repairs, outer_callback.report.findings) == (3, [])
    assert_inert(kit.trainer(device, cls=Weighted))


def test_the_callback_twice_counts_once(device):
    first, second = DevicePlacementCallback(), DevicePlacementCallback()
    trainer = kit.trainer(device, cls=Weighted, callbacks=[first, first, second])
    trainer.remove_callback(second)
    trainer.train()
    assert first.report.repairs == second.report.repairs == 3


def test_later_options_replace_earlier_ones_with_a_warning(device):
    trainer = kit.trainer(device, cls=Weighted, callbacks=[DevicePlacementCallback(strict=True)])
    with pytest.warns(UserWarning, match="replaces"):
        attach(trainer, DevicePlacementConfig(max_copy_mib=1))
    assert kit.trained(trainer)


def test_options_end_with_their_holder(device):
    trainer = kit.trainer(device, cls=Weighted, callbacks=[DevicePlacementCallback()])
    with attach(trainer, strict=True), pytest.raises(DeviceMismatchError):
        trainer.train()
    assert kit.trained(trainer)


def test_an_option_counts_when_it_is_given_its_default(device):
    trainer = kit.trainer(device, cls=Weighted, callbacks=[DevicePlacementCallback(strict=True)])
    with attach(trainer), pytest.raises(DeviceMismatchError):
        trainer.train()
    with pytest.warns(UserWarning, match="replaces"), attach(trainer, strict=False):
        assert kit.trained(trainer)
    with pytest.raises(DeviceMismatchError):
        trainer.train()


def test_hyperparameter_search(device):
    pytest.importorskip("optuna")
    callback, data = DevicePlacementCallback(), kit.examples(4)
    trainer = Weighted(
        None,
        kit.arguments(device),
        kit.collate,
        data,
        data,
        model_init=lambda: kit.llama(),
        callbacks=[callback],
    )
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-2)},
        compute_objective=lambda metrics: metrics["eval_loss"],
        n_trials=2,
        backend="optuna",
    )
    assert callback.report.repairs == 2 * (3 + 2)
    trainer.remove_callback(callback)
    assert "gather" not in vars(trainer.accelerator)


def test_a_deep_copy_of_the_trainer_trains_its_own_model(device):
    callback = DevicePlacementCallback()
    original = kit.trainer(device, cls=Weighted, callbacks=[callback])
    before = copy.deepcopy(original.model.state_dict())
    twin = copy.deepcopy(original)
    twin.train()
    torch.testing.assert_close(original.model.state_dict(), before, rtol=0, atol=0)
    assert (twin.pop_callback(DevicePlacementCallback).report.repairs, callback.report.repairs) == (
        3,
        0,
    )


def test_the_callback_pickles(device):
    callback = DevicePlacementCallback(keep_on_host="x")
    kit.trainer(device, cls=Weighted, callbacks=[callback]).train()
    twin = pickle.loads(pickle.dumps(callback))
    assert (twin.config, twin.report.findings) == (callback.config, callback.report.findings)


def test_copies_of_a_model_made_in_mid_run_use_their_own_weights(device):
    def examine(model, step):
        saved = io.BytesIO()
        torch.save(model, saved)
        assert b"trainer_plugins" not in saved.getvalue()
        ids = torch.ones(1, 2, dtype=torch.long, device=device)
        twin, replica = copy.deepcopy(model), model._replicate_for_data_parallel()
        nn.init.zeros_(twin.lm_head.weight)
        replica.lm_head = twin.lm_head
        examined.append([m(input_ids=ids).logits.any().item() for m in (model, twin, replica)])

    examined = []
    kit.trainer(device, callbacks=[DevicePlacementCallback(), EachStep(examine)]).train()
    assert examined == [[True, False, False]] * 3


def test_another_thread_is_left_alone(device):
    outcomes = []
    mismatch = EachStep(
        lambda m, s: outcomes.append(in_a_thread(lambda: torch.ones(16) * m.model.norm.weight))
    )
    callback = DevicePlacementCallback()
    kit.trainer(device, callbacks=[callback, mismatch]).train()
    assert all(isinstance(outcome, RuntimeError) for outcome in outcomes)
    assert (len(outcomes), callback.report.findings) == (3, [])


def test_recomputation_on_another_thread(device):
    def build(device, callbacks):
        model = kit.llama()
        model.model.layers[0].mlp = Scaled(model.model.layers[0].mlp)
        trainer = kit.trainer(device, model=model, callbacks=callbacks, gradient_checkpointing=True)
        trainer.accelerator.backward = lambda loss, **kwargs: in_a_thread(loss.backward)
        return trainer

    assert kit.assert_repaired(build, device)[0].count == 6


def test_the_threads_of_data_parallel_are_covered(device):
    parallel = nn.DataParallel(Scaled(nn.Identity()), device_ids=[0])
    x = torch.ones(16, device=device)
    arguments = ([parallel.module] * 2, [(x,), (x,)], [{}, {}])
    parallel.device_ids = [0, 0]
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        parallel.parallel_apply(*arguments)
    with kit.repairing(device):
        outputs = parallel.parallel_apply(*arguments)
    assert [output.tolist() for output in outputs] == [parallel.module.scale.tolist()] * 2


def test_a_missing_hook_point_gives_one_warning_that_names_the_loss(device, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_prepare_input")
    monkeypatch.delattr(transformers.Trainer, "predict")
    with pytest.warns(UserWarning, match="Unprotected") as caught:
        kit.trainer(device, callbacks=[DevicePlacementCallback()])
    (message,) = (str(w.message) for w in caught if "Unprotected" in str(w.message))
    assert "predict()" in message
    assert "namedtuples" in message


def test_events_arm_a_callback_that_bypassed_add_callback(device):
    def build(device, callbacks):
        trainer = kit.trainer(device, cls=Weighted)
        trainer.callback_handler.callbacks.extend(callbacks)
        return trainer

    assert kit.assert_repaired(build, device)[0].count == 3


def test_attach_needs_a_trainer():
    with pytest.raises(TypeError, match="Pass the trainer itself"):
        attach(kit.llama())


def test_a_subclass_may_use_a_wrapped_name_for_a_property(device):
    class Own(kit.with_loss(kit.weighted_loss)):
        generate = property(lambda self: self.model.generate)
        step = property(lambda self: self.state.global_step)

    trainer = kit.trainer(device, cls=Own)
    with attach(trainer) as plugin:
        trainer.train()
    assert trainer.step == plugin.report.repairs == 3


def test_a_failed_attach_leaves_no_patch():
    class Sealed(transformers.Trainer):
        def __setattr__(self, name, value):
            if name == "_device_placement":
                raise AttributeError("it is sealed")
            super().__setattr__(name, value)

    trainer = kit.trainer(kit.CPU, cls=Sealed)
    before = set(vars(trainer))
    with pytest.raises(AttributeError, match="sealed"):
        attach(trainer, loss_reduction="token")
    assert type(trainer) is Sealed
    assert set(vars(trainer)) == before


def test_del_frees_the_model_at_once(device):
    callback = DevicePlacementCallback(loss_reduction="token")
    kit.trainer(device).train()  # so that imports, which leave cycles, are done
    gc.disable()
    try:
        model = kit.llama()
        reference = weakref.ref(model.lm_head.weight)
        trainer = kit.trainer(device, model=model, callbacks=[callback])
        trainer.train()
        del trainer, model
        assert reference() is None
    finally:
        gc.enable()


def test_a_trainer_that_nobody_holds_trains(device):
    callback = DevicePlacementCallback()
    kit.trainer(device, cls=kit.Weighted, callbacks=[callback]).train()
    assert callback.report.repairs == 3


def test_a_copy_of_a_modules_attributes_runs_the_copy(device):
    ran = []

    def copy_and_call(model, step):
        twin = object.__new__(type(model.model))
        vars(twin).update(vars(model.model), forward=lambda: ran.append(step))
        twin()

    kit.trainer(device, callbacks=[DevicePlacementCallback(), kit.EachStep(copy_and_call)]).train()
    assert ran == [1, 2, 3]


def test_the_count_of_repairs_is_logged_and_not_returned(device):
    trainer = kit.trainer(device, cls=kit.Weighted, callbacks=[DevicePlacementCallback()])
    assert "device_repairs" not in trainer.train().metrics | trainer.evaluate()
    assert trainer.state.log_history[-1]["device_repairs"] > 3


TWO_RANKS = """
import torch, torch.distributed as dist, kit
from trainer_plugins import DeviceMismatchError
from trainer_plugins.simulator import simulate
with simulate() as device:
    dist.init_process_group("nccl")
    try:
        with kit.repairing(device, strict=True):
            dist.all_reduce(torch.ones(1, device="cpu" if dist.get_rank() else device))
    except DeviceMismatchError as error:
        print(str(error)[:18])
"""


@pytest.mark.slow
def test_a_rank_that_loses_its_peer_raises_the_peers_refusal(tmp_path):
    (tmp_path / "ranks.py").write_text(TWO_RANKS)
    done = kit.torchrun(tmp_path / "ranks.py")
    assert (done.returncode, "Rank 1 has stopped" in done.stdout) == (0, True), done.stderr
