"""Two ranks on the simulator, with NCCL's rules."""

import contextlib
import os
from pathlib import Path

import accelerate.utils
import pytest
import scenarios
import torch
import torch.distributed as dist
import trl_kit
from accelerate import PartialState
from reduction_kit import assert_step_matches_the_definition
from torch import nn

import kit
from trainer_plugins import DeviceMismatchError, DevicePlacementCallback, attach, losses, place
from trainer_plugins.simulator import simulate

RANK = int(os.environ.get("RANK", 0))


def filled(device, size=2):
    return torch.full((size,), RANK + 1.0, device=device)


def exchange(x):
    return dist.send(x, 1) if RANK == 0 else dist.recv(x, 0)


def halve_in_a_callback(x):
    future = dist.all_reduce(x, async_op=True).get_future()
    future.then(lambda done: done.value()[0].div_(2)).wait()


def halve_the_result(x):
    (work := dist.all_reduce(x, async_op=True)).wait()
    work.result()[0].div_(2)


def exchange_later(x):
    (dist.isend(x, 1) if RANK == 0 else dist.irecv(x, 0)).wait()


# Each takes this rank's values, and four slots for results.
RAW = {
    "all_reduce": lambda x, out: dist.all_reduce(x),
    "async": lambda x, out: dist.all_reduce(x, async_op=True).wait(),
    "future": lambda x, out: halve_in_a_callback(x),
    "result": lambda x, out: halve_the_result(x),
    "broadcast": lambda x, out: dist.broadcast(tensor=x, src=1),
    "reduce": lambda x, out: dist.reduce(x, 0) or (RANK and x.zero_()),
    "all_gather": lambda x, out: dist.all_gather(list(out.chunk(2)), x),
    "into_tensor": lambda x, out: dist.all_gather_into_tensor(out, x),
    "gather": lambda x, out: dist.gather(x, list(out.chunk(2)) if RANK == 0 else None),
    "scatter": lambda x, out: dist.scatter(out[:1], list(x.chunk(2)) if RANK == 0 else None),
    "reduce_scatter": lambda x, out: dist.reduce_scatter_tensor(out[:1], x),
    "all_to_all": lambda x, out: dist.all_to_all_single(out[:2], x),
    "send": lambda x, out: exchange(x),
}
if "handle_torch_function" in dist.isend.__code__.co_names:
    RAW["isend"] = lambda x, out: exchange_later(x)
if hasattr(dist, "gather_single"):
    RAW["gather_single"] = lambda x, out: dist.gather_single(x, out) or (RANK and out.add_(1))


def outcome(name, device):
    x, out = filled(device), torch.zeros(4, device=device)
    RAW[name](x, out)
    return x.tolist(), out.tolist()


def scenario_raw_collectives_from_the_host_or_another_ranks_device(device):
    PartialState()
    for name in RAW:
        expected = outcome(name, device)
        assert expected != (filled("cpu").tolist(), [0] * 4) or name in (
            "broadcast",
            "gather",
            "send",
            "isend",
        )
        with pytest.raises(RuntimeError, match="No backend type"):
            outcome(name, "cpu")
        for elsewhere in ("cpu", f"sim:{1 - RANK}", "cpu" if RANK else device):
            with kit.repairing(device) as report:
                assert outcome(name, elsewhere) == expected, name
            assert [f.kind for f in report.findings] == ["collective"] * (elsewhere != device), name


def scenario_async_results_arrive_without_their_own_wait(device):
    total, received = filled(kit.CPU), torch.zeros(2)
    with kit.repairing(device):
        dist.all_reduce(total, async_op=True)
        if "isend" in RAW:
            pending = dist.irecv(received, 1 - RANK)
            dist.isend(filled(kit.CPU), 1 - RANK).wait()
            assert received[:1].tolist() == [2 - RANK]
            assert pending.is_completed()
    assert total.tolist() == [3, 3]


def scenario_a_teacher_that_fsdp_left_unfilled_is_refused(device):
    teacher = kit.llama()
    teacher.name_or_path = "a checkpoint"
    with pytest.MonkeyPatch.context() as patch, kit.repairing(device):
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        patch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
        with pytest.raises(DeviceMismatchError, match="cpu_ram_efficient_loading"):
            teacher(torch.ones(1, 2, dtype=torch.long, device=device))


def scenario_functional_collectives(device):
    from torch.distributed import _functional_collectives as functional

    with pytest.raises(RuntimeError, match="No backend type"):
        functional.all_reduce(filled("cpu"), "sum", dist.group.WORLD)
    with kit.repairing(device):
        total = functional.all_reduce(filled("cpu"), "sum", dist.group.WORLD)
        assert (total.is_cpu, total.tolist()) == (True, [3, 3])
        inputs = [filled("cpu"), filled(device)]
        totals = functional.all_reduce_coalesced(inputs, "sum", dist.group.WORLD)
        assert [(t.device, t.tolist()) for t in totals] == [(t.device, [3, 3]) for t in inputs]
        wholes = functional.all_gather_into_tensor_coalesced(inputs, dist.group.WORLD)
        parts = functional.reduce_scatter_tensor_coalesced(inputs, "sum", [0, 0], dist.group.WORLD)
        for results, values in [(wholes, [1, 1, 2, 2]), (parts, [3])]:
            assert [(t.device, t.tolist()) for t in results] == [(t.device, values) for t in inputs]
        if hasattr(functional, "gather"):  # These three came with torch 2.16.
            results = [
                functional.reduce(filled("cpu"), 0, "sum", dist.group.WORLD),
                functional.gather(filled("cpu"), 0, dist.group.WORLD),
                functional.scatter(filled("cpu"), 1, dist.group.WORLD),
            ]
            assert all(result.is_cpu for result in results)
            assert RANK or [r.tolist() for r in results] == [[3, 3], [1, 1, 2, 2], [2]]


def scenario_gloo_and_mixed_groups_take_host_tensors(device):
    for backend in ("gloo", "cuda:nccl,cpu:gloo"):
        group, x = dist.new_group(backend=backend), filled("cpu")
        with kit.repairing(device) as report:
            dist.all_reduce(x, group=group)
        assert (x.tolist(), report.findings) == ([3, 3], [])


def scenario_objects_are_gathered(device):
    assert accelerate.utils.gather_object([RANK]) == [0, 1]


def scenario_accelerates_routes_return_to_where_the_caller_had_them(device):
    def loss(trainer, model, inputs):
        accelerator, x = trainer.accelerator, filled("cpu" if RANK else device, 1)
        gathered = accelerator.gather_for_metrics({"x": x, "y": x.to(device)})
        results = [
            gathered["x"],
            accelerate.utils.gather(x),
            accelerator.reduce(x, "sum"),
            accelerate.utils.reduce(x, "sum"),
        ]
        results.append(accelerator.pad_across_processes(x.repeat(RANK + 1)))
        assert [r.tolist() for r in results] == [[1, 2], [1, 2], [3], [3], [[1, 0], [2, 2]][RANK]]
        assert ({r.device for r in results}, gathered["y"].device) == ({x.device}, device)
        return model(**inputs).loss

    trainer = kit.trainer(None, cls=kit.with_loss(loss), max_steps=1)
    with pytest.raises(RuntimeError, match="No backend type"):
        trainer.accelerator.gather(filled("cpu"))
    with attach(trainer) as plugin:
        trainer.train()
        PartialState().debug = True
        assert trainer.accelerator.gather(filled("cpu", 1)).tolist() == [1, 2]
        PartialState().debug = False
    assert (
        Path(trainer.args.output_dir) / ["device_report.json", "device_report.rank1.json"][RANK]
    ).exists()
    assert RANK == 0 or plugin.report.findings[1].fix.startswith("put it on this rank's device")


def scenario_the_first_evaluation_gathers_host_logits(device):
    def evaluate(move, callbacks):
        trainer = kit.trainer(None, callbacks=callbacks)
        trainer.preprocess_logits_for_metrics = lambda logits, labels: move(
            logits[0] if isinstance(logits, tuple) else logits
        )
        trainer.compute_metrics = lambda result: {"sum": result.predictions.sum()}
        return trainer.evaluate()["eval_sum"]

    with pytest.raises(RuntimeError, match="No backend type"):
        evaluate(torch.Tensor.cpu, [])
    assert evaluate(torch.Tensor.cpu, [DevicePlacementCallback()]) == evaluate(lambda x: x, [])


def scenario_padding_free_sft_gathers_its_token_count(device):
    trl = pytest.importorskip("trl")

    if "padding_free" not in trl_kit.trl_class("SFTConfig").__dataclass_fields__:
        pytest.skip("this TRL has no padding-free SFT")
    has_the_bug = trl.__version__ == "0.16.1"

    def build(callbacks):
        return trl_kit.sft(
            None,
            callbacks,
            padding_free=True,
            max_length=None,
            per_device_train_batch_size=8,
            max_steps=1,
        )

    if has_the_bug:
        with pytest.raises(RuntimeError, match="No backend type"):
            build([]).train()
    trainer = build([callback := DevicePlacementCallback()])
    trainer.train()
    assert kit.history(trainer, ["num_tokens"])[0] == sum(
        map(len, trainer.train_dataset["input_ids"])
    )
    assert [f.library for f in callback.report.findings] == ["trl 0.16.1"] * has_the_bug


def scenario_a_kept_key_gets_past_ddp(device):
    class Model(nn.Linear):
        def forward(self, x, lengths):
            assert lengths.is_cpu
            return {"loss": super().forward(x).sum()}

    data = [{"x": torch.ones(1), "lengths": 1}] * 8
    callbacks = [DevicePlacementCallback(keep_on_host="lengths")]
    assert kit.trained(
        kit.trainer(None, model=Model(1, 1), collator=None, data=data, callbacks=callbacks)
    )


def scenario_ddp_with_unused_parameters(device):
    model = nn.Sequential(nn.Linear(1, 1, bias=False)).to(device)
    model[0].unused = nn.Linear(1, 1).to(device)
    ddp = nn.parallel.DistributedDataParallel(model, [RANK], find_unused_parameters=True)
    for _ in range(2):
        ddp(filled(device, 1)).backward()
    assert model[0].weight.grad.item() == 3


def scenario_a_sharded_and_offloaded_model_keeps_its_layout(device):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("the simulator cannot resize storage on this torch")

    def run(context):
        model = kit.llama()
        for part in (*model.model.layers, model):
            fully_shard(part, offload_policy=CPUOffloadPolicy())
        with context as report:
            loss = model(**place(kit.collate(kit.examples(2)), device)).loss
            loss.backward()
        assert report is None or not report.findings
        return loss.item(), [
            (p.device, p.placements, p.grad.to_local().sum()) for p in model.parameters()
        ]

    assert run(kit.repairing(device)) == run(contextlib.nullcontext())


def scenario_a_hard_coded_device_is_found_on_the_other_rank(device):
    def loss(trainer, model, inputs):
        return model(**inputs).loss * torch.ones(1, device="sim:0")[0]

    trainer = kit.trainer(
        None, cls=kit.with_loss(loss), callbacks=[callback := DevicePlacementCallback()]
    )
    assert kit.trained(trainer)
    assert [finding.ranks for finding in callback.report.findings] == [[1]] * RANK


def scenario_reductions_give_one_process_gradient(device):
    if not hasattr(kit.transformers.Trainer, "_get_num_items_in_batch"):
        pytest.skip("this transformers cannot keep packed samples apart without flash attention")
    for layout in ("padded", "packed", "sft_padded", "sft_packed"):
        for reduction in ("token", "sample", "square"):
            assert_step_matches_the_definition(layout, reduction, None, size=2, accumulation=2)


def scenario_host_weights_are_summed_over_ranks(device):
    assert losses.total_weight([filled("cpu"), filled("cpu" if RANK else device)]).item() == 12


@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_two_ranks(name):
    if not hasattr(PartialState, "_prepare_backend"):
        pytest.skip("this accelerate cannot be made distributed on the simulator")
    scenarios.assert_passes(__file__, name)


if __name__ == "__main__":
    with simulate() as own_device:
        scenarios.run_all(globals(), own_device)
