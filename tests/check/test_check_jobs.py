"""`check` takes a job as its owner starts it."""

import json
import os

import pytest
import transformers

import kit
from trainer_plugins._cli import main
from trainer_plugins._rehearsal.launch.notebook import Notebook

slow = pytest.mark.slow
BUG = "import torch\ntorch.ones(2).cuda() + torch.ones(2)\n"


def notebook(*sources):
    cells = [{"cell_type": "code", "source": source.splitlines(True)} for source in sources]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "!"}, *cells], "nbformat": 4})


@slow
@pytest.mark.parametrize(
    ("line", "ranks"),
    kit.first(
        2,
        [
            ("-m job.train --flag", []),
            ("torchrun --nnodes 4 --master_addr 127.0.0.1 --nproc-per-node 8 job/train.py", [0, 1]),
            (
                "accelerate launch --use_deepspeed --zero_stage 3 --num_processes 2 job/train.py",
                [0, 1],
            ),
            ("deepspeed --num_gpus 2 job/train.py", [0, 1]),
            ("job/spawn.py", []),
        ],
    ),
)
def test_any_command_line(line, ranks, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(BUG)
    (tmp_path / "job/spawn.py").write_text(
        "import torch\ndef work(rank): torch.ones(2).cuda() + torch.ones(2)\n"
        "if __name__ == '__main__': torch.multiprocessing.spawn(work)"
    )
    done, findings = kit.check(tmp_path, *line.split(), cwd=tmp_path)
    assert (done.returncode, kit.lines(findings)) == (1, [2]), done.stderr
    assert findings[0]["ranks"] == ranks


@slow
def test_a_shell_script_harms_nothing_and_hides_no_failure(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("out/model.bin", "train.log"):
        (tmp_path / name).write_text("precious")
    (tmp_path / "train.py").write_text(f"{BUG}import os\nprint(os.listdir())\nraise KeyError")
    (tmp_path / "go.sh").write_text(
        "export PYTHONPATH=.\nrm -rf out\npython train.py | tee train.log\nmv train.log old.log\n"
    )
    done, findings = kit.check(tmp_path, "bash", "go.sh", cwd=tmp_path)
    assert (done.returncode, kit.lines(findings), "'out'" in done.stdout) == (2, [2], False)
    assert [(tmp_path / name).read_text() for name in ("out/model.bin", "train.log")] == [
        "precious"
    ] * 2
    assert not (tmp_path / "old.log").exists()


@slow
def test_a_notebook_names_the_cell_and_its_line(tmp_path):
    cells = "%pip install torch \\\n  x\nif True:\n    !df\nx = (5\n% 2)", "%%bash\nexit 1", BUG
    (tmp_path / "job.ipynb").write_text(notebook(*cells), encoding="utf-8-sig")
    done, (finding,) = kit.check(tmp_path, "job.ipynb", "--shrink", cwd=tmp_path)
    assert (done.returncode, "job.ipynb cell 4:2 in <module>" in done.stdout) == (1, True)
    assert finding["source"] == BUG.splitlines()[1]
    for said in (
        "cell 2, line 4 is skipped: !df",
        "cell 3, line 1 is skipped: %%bash",
        "--shrink goes to the script",
    ):
        assert said in done.stderr


@slow
@pytest.mark.parametrize(
    "first", ["trainer_plugins import place", "trainer_plugins.simulator import counts"]
)
def test_a_script_may_import_this_package_before_torch(first, check):
    done, findings = check(f"from {first}\n{BUG}")
    assert (done.returncode, kit.lines(findings)) == (1, [3]), done.stderr


def test_a_notebook_that_is_not_one_is_refused(tmp_path):
    (tmp_path / "job.ipynb").write_text('{"worksheets": []}')
    with pytest.raises(ValueError, match="not a notebook of format 4"):
        Notebook.read(tmp_path / "job.ipynb", [])


@slow
def test_the_extension_checks_each_cell(tmp_path):
    pytest.importorskip("IPython")
    cells = ["%load_ext trainer_plugins", BUG, "print('next')", "torch.save(1, 'w.pt')"]
    cells += ["open('log', 'w').write('text')", "print(open('log').read())", "!echo > shell"]
    source = (
        f"import IPython\nfor cell in {cells}: IPython.InteractiveShell.instance().run_cell(cell)"
    )
    done = kit.python("-c", source, cwd=tmp_path, IPYTHONDIR=str(tmp_path / "ipython"))
    before, _, after = done.stdout.partition("next")
    assert ("Fix: move" in before, "Fix:" in after) == (True, False), done.stderr
    assert ("text\n" in after, os.listdir(tmp_path)) == (True, ["ipython"])


def test_an_accelerate_config_is_refused_and_the_report_says_so(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("distributed_type: FSDP")
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    arguments = "check", "--json", tmp_path / "pipe", "--config", tmp_path / "a.yaml", __file__
    assert main(list(map(str, arguments))) == 2
    assert "check accelerate launch --config_file" in capsys.readouterr().err
    assert json.loads(os.read(reader, 10**4))["status"] == "unchecked"
    os.close(reader)


@slow
@pytest.mark.exhaustive
def test_own_loops_end_early_and_an_endless_one_is_stopped(check, tmp_path):
    done, findings = check(
        """
        import torch
        model = torch.nn.Linear(4, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def step(batch):
            model(batch.cuda()).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        loader = torch.utils.data.DataLoader(torch.ones(4).expand(10**8, 4))
        for number, batch in enumerate(loader): step(batch)
        print("steps", number + 1)
        for batch in loader: model(batch)
        batches = iter(loader)
        any(step(next(batches)) for _ in iter(int, 1))
        """,
        *("--steps=2", "--rows=100"),
    )
    assert (done.returncode, kit.lines(findings), "steps 100000000\n" in done.stdout) == (
        1,
        [10],
        True,
    )
    assert json.loads((tmp_path / "found.json").read_text())["coverage"]["stopped"]


@slow
def test_compute_metrics_may_know_the_whole_evaluation_set(check):
    done, _ = check(
        """
        import kit, torch
        for size in (16, 400):
            trainer = kit.trainer(None, data=kit.examples(size), disable_tqdm=False, max_steps=99)
            gold = kit.collate(trainer.eval_dataset)["labels"].numpy()
            trainer.compute_metrics = lambda p: {"a": (p.predictions.argmax(-1) == gold).mean()}
            assert "eval_a" in trainer.evaluate()
        trainer.train()
        """
    )
    assert (done.returncode, "3/3" in done.stderr, "/99" in done.stderr) == (0, True, False), (
        done.stderr
    )


LOAD = """
        import kit, peft, torch, transformers
        def load(**options):
            return transformers.AutoModelForCausalLM.from_pretrained("large", **options)
"""


@pytest.fixture
def large(tmp_path):
    sizes = {"num_hidden_layers": 6, "vocab_size": kit.VOCABULARY, "pad_token_id": 0}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path / "large")


@slow
def test_qlora_runs_and_quantised_weights_keep_their_rules(check, large):
    done, findings = check(
        LOAD
        + """
        for bits in (4, 8):
            config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
            model = load(quantization_config=config, device_map="auto" if bits == 4 else None)
            model = peft.prepare_model_for_kbit_training(model)
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
            kit.trainer(None, model=model, optim="paged_adamw_8bit", max_steps=1).train()
            model = model.merge_and_unload()
            assert not model.model.layers[5].mlp.up_proj.weight.is_floating_point()
        model.half()
        """,
        *("--shrink", "--devices=2"),
    )
    assert (done.returncode, [f["kind"] for f in findings]) == (1, ["setup"]), done.stderr
    assert (findings[0]["user_line"], "bitsandbytes stood in" in done.stdout) == (13, True)


@slow
def test_packages_that_need_a_gpu_stand_in_or_are_all_named(check):
    done, findings = check(
        """
        import contextlib, deepspeed, torch
        from flash_attn import flash_attn_varlen_func as attend
        q, bounds = torch.ones(5, 2, 8).cuda().half(), torch.tensor([0, 2, 5]).int().cuda()
        assert attend(q, q, q, bounds, bounds, 3, 3, causal=True).shape == q.shape
        with contextlib.suppress(RuntimeError): attend(q, q, q, bounds.cpu(), bounds, 3, 3)
        with contextlib.suppress(RuntimeError): attend(q.float(), q, q, bounds, bounds, 3, 3)
        config = {"fp16": {"enabled": True}, "train_batch_size": 1, "optimizer": {"type": "Adam"}}
        engine, *_ = deepspeed.initialize(model=torch.nn.Linear(8, 1), config=config)
        engine.backward(engine(q).sum()), engine.step()
        from unsloth import FastLanguageModel
        import xformers
        """
    )
    assert [(f["line"], f["kind"]) for f in findings] == [(5, "operation"), (6, "dtype")], (
        done.stderr
    )
    assert "Unsloth cannot be simulated" in done.stderr
    assert (done.returncode, "Nor can xformers" in done.stderr) == (2, True)


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("width", "status"), [(128, 1), (2**17, 2)])
def test_a_job_that_counts_on_the_width_gets_it_if_it_fits(check, tmp_path, width, status):
    transformers.BertConfig(hidden_size=width, num_attention_heads=2).save_pretrained(
        tmp_path / "m"
    )
    done, findings = check(
        f"""
        import torch, transformers
        body = transformers.AutoModel.from_pretrained("m").cuda()
        head = torch.nn.Linear({width}, 2).cuda()
        scores = head(body(torch.ones(1, 4).long().cuda()).pooler_output)
        (scores * torch.ones(2)).sum().backward()
        """,
        *("--shrink", "--max-memory=3GB"),
    )
    assert (done.returncode, "at the real width" in done.stderr) == (status, True), done.stderr
    assert [finding["line"] for finding in findings] == [5] * (status == 1)
    assert ("unconfirmed" in done.stdout + done.stderr) == (status == 2)


@slow
@pytest.mark.exhaustive
def test_shrink_keeps_device_map(check, large):
    source = LOAD + '        kit.trainer(None, model=load(device_map="auto")).train()'
    done, (finding,) = check(source, "--shrink", "--ranks=2")
    assert (done.returncode, finding["kind"], "device_map" in finding["fix"]) == (1, "setup", True)


@slow
@pytest.mark.exhaustive
def test_on_two_ranks_qlora_needs_no_device_map_and_activations_may_be_offloaded(check, tmp_path):
    kit.save_checkpoint(tmp_path / "large")
    done, findings = check(
        LOAD
        + """
        model = load(quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True))
        trainer = kit.trainer(None, model=peft.get_peft_model(model, peft.LoraConfig()))
        park = lambda x: torch.empty_like(x, device="cpu", pin_memory=True).copy_(x)
        x = torch.ones(2, device=trainer.args.device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(park, lambda host: host.to(x.device)):
            x.square().sum().backward()
        trainer.train()
        """,
        "--ranks=2",
    )
    assert (done.returncode, findings) == (0, []), done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_script_that_spawns_its_ranks_is_not_started_twice(check):
    source = """
        import os, torch
        def main(rank):
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
            torch.distributed.init_process_group("nccl", rank=rank, world_size=2)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
        """
    done, findings = check(source, "--ranks=2", "--timeout=60")
    assert (done.returncode, findings) == (2, [])
    assert "the script starts its own ranks" in done.stdout + done.stderr
