"""What only `check`, `align` and `run` can show of a job that does not learn."""

import pytest

import kit

pytestmark = pytest.mark.slow


def test_check_sees_what_a_script_does_around_its_training(check):
    done, findings = check(
        """
        import datasets, kit, peft, torch, trl
        model = kit.llama()
        model.load_state_dict(torch.compile(kit.llama()).state_dict(), strict=False)
        peft.get_peft_model(kit.llama(), peft.LoraConfig(r=2)).save_pretrained("adapter")
        frozen = peft.PeftModel.from_pretrained(kit.llama(), "adapter")
        frozen.enable_input_require_grads()
        kit.trainer(None, model=frozen).train()
        row = {"input_ids": [5] * 20, "labels": [-100] * 18 + [5, 5]}
        row["attention_mask"] = [1] * 20
        args, tokenizer = kit.arguments(None, trl.SFTConfig, max_length=8), kit.tokenizer()
        rows = datasets.Dataset.from_list([row] * 40)
        cut = lambda batch: {key: torch.tensor([r[key][:8] for r in batch]) for key in row}
        args.dataset_kwargs, args.remove_unused_columns = {"skip_prepare_dataset": True}, False
        trl.SFTTrainer(kit.llama(), args, cut, rows, processing_class=tokenizer).train()

        own = torch.nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        decay = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for x in torch.utils.data.DataLoader(torch.randn(16, 2), 2):
            own(x.cuda()).sum().backward(), optimizer.step(), optimizer.zero_grad()
        """
    )
    problems = {finding["problem"]: finding["line"] for finding in findings}
    words = "'_orig_mod.'", "loaded for inference", "never stepped", "max_length=8 cuts the answer"
    lines = [[line for problem, line in problems.items() if part in problem] for part in words]
    assert (done.returncode, lines[:3], len(lines[3])) == (1, [[3], [5], [18]], 1), done.stderr
    assert {(f["kind"], f["outcome"]) for f in findings} == {("learning", "silent")}


def test_a_trainer_that_drops_every_row_is_told_which_limit_did_it(check):
    done, (finding,) = check(
        """
        import datasets, kit, trl
        rows = datasets.Dataset.from_list([{"prompt": "the cat " * 9, "completion": "sat"}] * 40)
        args = kit.arguments(None, trl.SFTConfig, max_length=8)
        trl.SFTTrainer(kit.llama(), args, None, rows, processing_class=kit.tokenizer()).train()
        """
    )
    assert (done.returncode, finding["kind"], finding["user_line"]) == (1, "learning", 4), (
        done.stderr
    )
    assert "all 40 rows: none has its answer within max_length=8" in finding["problem"]


def test_a_nan_in_a_loop_of_ones_own_is_traced_by_a_second_run(check):
    done, (finding,) = check(
        """
        import torch
        model = torch.nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            loss = (-model(torch.ones(2).cuda()).abs()).sqrt()
            loss.mean().backward(), optimizer.step(), optimizer.zero_grad()
        """
    )
    assert (done.returncode, finding["line"], finding["subject"]) == (1, 5, "parameter weight")
    assert "sqrt() made the first NaN" in finding["problem"]


@pytest.mark.exhaustive
def test_a_trainers_nan_is_traced_on_the_rank_where_it_begins(check):
    done, (finding,) = check(
        """
        import kit
        def loss(trainer, model, inputs):
            return (model(**inputs).loss * trainer.args.process_index).sqrt()
        kit.trainer(None, cls=kit.with_loss(loss)).train()
        """,
        "--ranks=2",
    )
    assert (done.returncode, finding["line"], finding["ranks"]) == (1, 3, [0]), done.stderr


@pytest.mark.exhaustive
def test_ranks_are_judged_by_what_ran_and_not_by_the_source(check, tmp_path, monkeypatch):
    done, findings = check(
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        decay = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for step in range(4):
            noise = torch.randn(3, 2).cuda()
            with model.no_sync():
                (model(noise).sum() * (1 + rank)).backward()
            optimizer.step(), optimizer.zero_grad()
            if "AVERAGE" in os.environ:
                decay.step(), [dist.all_reduce(param.data) for param in model.parameters()]
        dist.destroy_process_group()
        """,
        "--ranks=2",
    )
    assert sorted(finding["operation"] for finding in findings) == ["replicas", "schedule"]
    monkeypatch.setenv("AVERAGE", "1")
    done, findings = kit.check(tmp_path, "--ranks=2", "train.py", cwd=tmp_path)
    assert (done.returncode, findings) == (0, []), done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(("averages", "faults"), [(True, []), (False, ["replicas"])])
def test_an_average_is_seen_after_a_shrunk_run_has_dropped_its_values(averages, faults, check):
    done, findings = check(
        f"""
        import accelerate, kit, torch
        from accelerate.local_sgd import LocalSGD
        accelerator, model = accelerate.Accelerator(), kit.llama(hidden_size=320)
        rows = [torch.randint(29, [8 if i < 24 else 600]) for i in range(80)]
        loader = torch.utils.data.DataLoader([{{"input_ids": r, "labels": r}} for r in rows], 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        with LocalSGD(accelerator, model, 8) if {averages} else model.no_sync():
            for batch in loader:
                accelerator.backward(model(**batch).loss), optimizer.step(), optimizer.zero_grad()
        """,
        *("--shrink", "--ranks=2"),
    )
    assert "have no values" in done.stderr
    assert [finding["operation"] for finding in findings] == faults, done.stderr
    assert done.returncode == bool(faults)


def test_a_trained_weight_is_saved_if_any_file_holds_it(check):
    done, (finding,) = check(
        """
        import kit, peft, torch
        model = peft.get_peft_model(inner := kit.llama(), peft.LoraConfig(r=2))
        inner.lm_head.requires_grad_(True), inner.model.norm.requires_grad_(True)
        kit.trainer(None, model=model).train()
        torch.save(inner.lm_head.state_dict(), "head.pt")
        model.save_pretrained("adapter")
        """
    )
    assert (done.returncode, finding["line"]) == (1, 6), done.stderr
    assert finding["problem"].startswith("model.norm.weight is trained and in no saved file")


def test_nothing_is_concluded_from_made_up_weights(check, tmp_path):
    kit.save_checkpoint(tmp_path / "model")
    source = """
        import kit, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("model")
        loss = lambda trainer, model, inputs: (5e-3 - model(**inputs).loss).sqrt()
        kit.trainer(None, model=model, cls=kit.with_loss(loss)).train()
    """
    done, findings = check(source, "--shrink")
    assert (done.returncode, findings) == (0, []), done.stderr


def test_align_names_ranks_that_drift_apart(tmp_path):
    (tmp_path / "train.py").write_text(
        "import kit\npast = lambda trainer, model, inputs: trainer.model(**inputs).loss\n"
        "kit.trainer(None, cls=kit.with_loss(past)).train()"
    )
    done = kit.command("align", "train.py", cwd=tmp_path)
    assert (done.returncode, "inside DDP's wrapper" in done.stdout) == (1, True), done.stderr


def test_run_reads_the_yaml_key(tmp_path):
    (tmp_path / "job.yaml").write_text("sanity_check: true")
    (tmp_path / "train.py").write_text(
        "import kit\nloss = lambda trainer, model, inputs: (model(**inputs).loss * 0).sqrt()\n"
        "kit.trainer(None, cls=kit.with_loss(loss)).train()"
    )
    done = kit.command("run", "--config=job.yaml", "train.py", cwd=tmp_path)
    assert (done.returncode, "This run cannot learn" in done.stderr) == (1, True), done.stderr


@pytest.mark.exhaustive
def test_one_rank_may_load_an_average_of_the_weights_to_save_it(check):
    done, findings = check(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        average = torch.optim.swa_utils.AveragedModel(model.module)
        for step in range(3):
            model(torch.randn(3, 2).cuda()).sum().backward()
            optimizer.step(), optimizer.zero_grad(), average.update_parameters(model.module)
        if rank == 0:
            model.module.load_state_dict(average.module.state_dict())
            torch.save(model.module.state_dict(), "final.pt")
        dist.destroy_process_group()
        """,
        "--ranks=2",
    )
    assert (done.returncode, findings) == (0, []), done.stderr


@pytest.mark.parametrize(
    ("trained", "at_step_500", "found"),
    kit.first(
        1,
        [
            ("ddp.module", "[dist.all_reduce(p.data) for p in ddp.parameters()]", []),
            ("ddp.module", "dist.barrier()", ["parameter weight"]),
            ("ddp", "ddp.requires_grad_(True)", ["parameter bias"]),
            ("ddp.module", "PeriodicModelAverager(10**6)", []),
        ],
    ),
)
def test_replicas_are_followed_past_the_first_steps(trained, at_step_500, found, check):
    done, findings = check(
        f"""
        import torch, torch.distributed as dist
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        model = torch.nn.Linear(2, 1).cuda()
        model.bias.requires_grad_(False)
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        for step in range(1, 900):
            ({trained}(torch.ones(2).cuda()).sum() * (1 + rank)).backward()
            optimizer.step(), optimizer.zero_grad(), dist.barrier()
            if step % 500 == 0:
                {at_step_500}
        """,
        "--ranks=2",
    )
    assert (done.returncode, [f["subject"] for f in findings]) == (len(found), found), done.stderr


@pytest.mark.exhaustive
def test_numpy_may_save_a_trained_weight_beside_the_adapter(check):
    done, findings = check(
        """
        import kit, numpy, peft
        model = peft.get_peft_model(kit.llama(), peft.LoraConfig(r=2))
        weight = model.get_input_embeddings().weight.requires_grad_()
        kit.trainer(None, model=model).train()
        model.save_pretrained("adapter")
        numpy.save("adapter/embeddings.npy", weight.detach().cpu().numpy())
        """
    )
    assert (done.returncode, findings) == (0, []), done.stderr
