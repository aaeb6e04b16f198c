"""`check --gpu`: will it fit?"""

import json
import re
import textwrap

import pytest
import transformers

import kit
from tools.memory import __main__ as recorded
from trainer_plugins._cli import main
from trainer_plugins._core.cards import CARDS, GIB, find_card
from trainer_plugins._rehearsal.check.messages import Settings
from trainer_plugins._rehearsal.launch.command_line import CommandLine

slow = pytest.mark.slow
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000}
IN_CI = ("evaluation", "padded", "fsdp2", "zero3", "qlora")
WEIGHTS = 311_445_504
START = """
import sys, torch, transformers
def load(**options):
    return transformers.AutoModelForCausalLM.from_pretrained("llama", dtype="bfloat16", **options)
def rows(*lengths):
    return [{"input_ids": torch.arange(n) % 29, "labels": torch.arange(n) % 29} for n in lengths]
def trainer(model, data, options={}, **settings):
    settings = {"bf16": True, "save_strategy": "no", "disable_tqdm": True} | settings
    arguments = transformers.TrainingArguments("out", **settings)
    return transformers.Trainer(model, arguments, train_dataset=data, **options)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]).save_pretrained(
        tmp_path / "llama"
    )
    kit.tokenizer().save_pretrained(tmp_path / "llama")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return lambda source: (tmp_path / "train.py").write_text(START + textwrap.dedent(source))


@pytest.fixture
def measured(write):
    """The full-size run alone."""

    def run(source, *arguments, gpu="80GiB", **settings):
        write(source)
        command = CommandLine.find("train.py", list(map(str, arguments)), None)
        verdict = recorded.measure(command, Settings(card=find_card(gpu), **settings))
        assert verdict.failure is None, verdict.failure.message + verdict.failure.details
        return verdict.memory

    return run


def checked(tmp_path, *arguments):
    done, _ = kit.check(tmp_path, *arguments, cwd=tmp_path)
    return done, json.loads((tmp_path / "found.json").read_text())


@pytest.mark.parametrize(
    ("text", "key"),
    [
        *((text, "a100-80gb") for text in ("A100-80GB", "a100 80gb", "NVIDIA A100-SXM4-80GB")),
        *((text, "rtx-4090") for text in ("4090", "RTX 4090", "rtx_4090")),
        *((text, "h100") for text in ("H100", "h100-80gb")),
        *((text, "t4") for text in (" Tesla T4", "T4 16GB", "T4 (16 GB)")),
        *((text, "a100-80gb") for text in ("A100-80G", "NVIDIA A100 80GB PCIe", "a100_80gb")),
        *((card.name, key) for key, card in CARDS.items()),
        ("A10G", "a10g"),
    ],
)
def test_a_card_is_found_as_people_type_it(text, key):
    assert find_card(text) == CARDS[key]


@pytest.mark.parametrize("text", ["24GiB", "24 gib", "24576MiB", "24.0GiB"])
def test_a_size_is_in_gib(text):
    assert find_card(text).memory == 24 * GIB


def test_a_size_in_gb_grants_no_more_than_such_a_card_has():
    assert find_card("24GB").memory == find_card("24 g").memory == CARDS["l4"].memory
    assert find_card("12GB").memory == 12 * 10**9


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a100", "a100-40gb or a100-80gb"),
        ("24", "such as 24GiB"),
        ("0GB", "under 1 GiB"),
        ("t4 80gb", "neither"),
    ],
)
def test_an_unclear_card_is_refused(text, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--gpu", text, __file__])
    assert said in capsys.readouterr().err


@slow
@pytest.mark.parametrize("name", kit.cases(recorded.JOBS, IN_CI))
def test_the_peak_is_that_of_cudas_own_allocator(name):
    assert recorded.compare(name)


@slow
def test_a_job_that_does_not_fit_gets_advice_that_holds(measured, tmp_path):
    source = """
        import os
        os.mkdir("logs")  # which the second run must not find
        print("BATCH", size := int(sys.argv[1]), file=open("logs/size", "x"))
        options = {"per_device_train_batch_size": size, "gradient_checkpointing": "c" in sys.argv}
        trainer(load(), rows(2048) * 64, **options).train()
        print("PEAK", torch.cuda.max_memory_allocated())
    """
    largest = measured(source, 32, gpu="16GiB").largest_batch_size
    done, report = checked(tmp_path, "--gpu", "16GiB", "train.py", largest + 1)
    (finding,), memory = report["findings"], report["memory"]
    assert (done.returncode, finding["kind"], memory["fits"]) == (1, "memory", False), done.stderr
    assert finding["user_line"] == START.count("\n") + 6
    assert f"per_device_train_batch_size={largest}," in finding["fix"]
    assert re.findall(r"PEAK (\d+)", done.stdout) == [str(memory["peak_bytes"])]
    assert re.search(r"logits +[\d.]+ GiB  #+\n", done.stdout)
    parts = memory["gpus"][0]["parts"]
    assert (sum(parts.values()), memory["lengths"]) == (memory["peak_bytes"], [2048])
    assert (parts["weights"], parts["optimizer_state"]) == pytest.approx(
        (2 * WEIGHTS, 4 * WEIGHTS), rel=1e-3
    )

    assert measured(source, largest, gpu="16GiB").fits
    saved = memory["peak_bytes"] - measured(source, largest + 1, "c").peak_bytes
    assert memory["savings"]["gradient_checkpointing"] == pytest.approx(
        saved, abs=0.1 * memory["peak_bytes"]
    )


@slow
def test_a_script_sees_its_card_and_its_own_memory(check):
    done, findings = check(
        """
        import torch
        gib, cuda = 2**30, torch.cuda
        assert (cuda.get_device_name(), cuda.get_device_capability()) == ("Tesla T4", (7, 5))
        assert cuda.is_bf16_supported() and not cuda.is_bf16_supported(including_emulation=False)
        free, total = cuda.mem_get_info()
        assert 14 * gib < free < total == cuda.get_device_properties(0).total_memory < 15 * gib
        x = torch.ones(gib, device="cuda")
        y = (x[:10], x.half())
        assert cuda.memory_allocated() == torch.accelerator.memory_allocated() == 6 * gib
        assert (cuda.mem_get_info()[0], cuda.memory_allocated(1)) == (free - 6 * gib, 0)
        del x, y
        assert (cuda.memory_allocated(), cuda.memory_reserved()) == (0, 6 * gib)
        assert cuda.max_memory_allocated() == cuda.memory_stats()["active_bytes.all.peak"] > 0
        cuda.empty_cache(), cuda.reset_peak_memory_stats()
        assert cuda.max_memory_allocated() == cuda.memory_reserved() == 0
        """,
        *("--gpu", "t4"),
    )
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "a peak of 6.0 GiB in the script, at train.py:8" in done.stdout


@slow
@pytest.mark.exhaustive
def test_a_t4_has_no_flash_attention_and_emulates_bfloat16(write, tmp_path):
    write('trainer(load(attn_implementation="flash_attention_2"), rows(8) * 8).train()')
    done, report = checked(tmp_path, "--gpu", "t4", "train.py")
    (flash,) = report["findings"]
    assert (done.returncode, flash["kind"], "sdpa" in flash["fix"]) == (1, "setup", True)
    assert "the Tesla T4 only emulates bfloat16, which is slow" in report["notes"]


@slow
def test_faults_are_found_too_and_those_of_the_full_length(write, tmp_path):
    write(
        """
        model = load().cuda()
        positions = torch.nn.Embedding(256, 2048).cuda()
        for batch in torch.utils.data.DataLoader(rows(512) * 8, 2):
            model(batch["input_ids"].cuda()).logits.mean() * torch.ones(2).cuda() * torch.ones(2)
            positions(torch.arange(batch["input_ids"].shape[1]).cuda())
        """
    )
    done, report = checked(tmp_path, "--gpu", "h100", "train.py")
    assert [finding["kind"] for finding in report["findings"]] == ["operation", "index"]
    assert done.returncode == 1


@slow
@pytest.mark.exhaustive
def test_a_job_that_fails_only_at_full_size_is_not_clean(write, tmp_path):
    write("torch.ones(2).cuda() + 1\nassert load().config.hidden_size < 100")
    done, report = checked(tmp_path, "--gpu", "h100", "train.py")
    assert (done.returncode, report["cause"]) == (2, "departure")
    assert report["reason"].startswith("at full size, unconfirmed: the script raised Assertion")


@slow
@pytest.mark.exhaustive
def test_lazy_layers_are_counted_once_they_have_weights(check, tmp_path):
    done, _ = check(
        """
        import torch
        model = torch.nn.Sequential(torch.nn.LazyLinear(2**12), torch.nn.LazyLinear(2**12)).cuda()
        model(torch.ones(2).cuda()).sum().backward()
        print("MIB", torch.cuda.memory_allocated() // 2**27 * 128)
        """,
        *("--gpu", "t4"),
    )
    assert (done.returncode, "MIB 128" in done.stdout) == (0, True), done.stderr


@slow
def test_a_large_model_of_the_users_own_takes_no_memory(check, tmp_path):
    done, findings = check(
        """
        import resource, torch
        from torch import nn
        blocks = (nn.TransformerEncoderLayer(8192, 64, 32768, batch_first=True) for _ in range(8))
        model = nn.Sequential(*blocks).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(64, 1024, 8192), 4):
            loss = model(batch.cuda()).square().mean()
            assert loss.isfinite()
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
        torch.save(model.state_dict(), "model.pt")
        model.load_state_dict(torch.load("model.pt"))
        print("RESIDENT", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        """,
        *("--gpu", "h100"),
    )
    assert (done.returncode, [finding["kind"] for finding in findings]) == (1, ["memory"]), (
        done.stderr
    )
    assert "cannot be shrunk" in done.stderr
    assert int(re.search(r"RESIDENT (\d+)", done.stdout)[1]) < 2**20  # KiB
    assert not (tmp_path / "model.pt").exists()


@slow
def test_the_longest_row_counts_wherever_it_is(measured):
    source = """
        import datasets, trl
        data = datasets.Dataset.from_dict({"text": ["abc"] * 900 + ["a" * 5000] + ["abcd"] * 900})
        settings = trl.SFTConfig("out", max_length=3000, per_device_train_batch_size=2, bf16=True,
            eval_strategy="steps", load_best_model_at_end=True)
        sft = trl.SFTTrainer("llama", settings, train_dataset=data, eval_dataset=data)
        sft.train()
        sft.save_model("final")
        transformers.AutoModelForCausalLM.from_pretrained("final")
    """
    memory = measured(source)
    assert (memory.lengths[-1], "include the dataset's longest" in str(memory)) == (3000, True)


@slow
@pytest.mark.exhaustive
def test_a_stream_says_that_later_batches_may_be_longer(measured):
    source = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(rows(64) * 99)
        trainer(load(), Stream(), max_steps=99, use_liger_kernel=True).train()
    """
    text = str(measured(source, rows=50))
    assert ("Later batches may be longer" in text, "Uncertain: Liger" in text) == (True, True)


@slow
def test_evaluation_that_gathers_logits_is_named(measured):
    source = """
        def accuracy(prediction):
            return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}
        judge = trainer(load(), None, {"compute_metrics": accuracy})
        assert "eval_accuracy" in judge.evaluate(rows(512) * 4000)
        assert len(judge.predict(rows(512) * 4000).predictions) == 4000
    """
    memory = measured(source)
    assert memory.peak_bytes == pytest.approx(2 * WEIGHTS + 2 * 4000 * 512 * 32000 * 4, rel=0.01)
    assert (memory.gpus[0].during, "eval_accumulation_steps" in memory.finding.fix) == (
        "evaluation",
        True,
    )


@slow
def test_generation_counts_its_whole_cache(measured):
    source = """
        prompts = torch.ones(64, 8, dtype=torch.long).cuda()
        assert load().cuda().generate(prompts, max_new_tokens=8000, do_sample=True).shape[1] == 8008
    """
    cache = 64 * 8008 * 4 * 2 * 512 * 2  # layers, keys and values, their width, bytes
    assert measured(source).peak_bytes == pytest.approx(2 * WEIGHTS + cache, rel=0.05)


@slow
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
@pytest.mark.exhaustive
def test_a_reference_model_counts(name, measured):
    source = """
        import datasets, trl
        data = datasets.Dataset.from_list([{"prompt": "ab", "chosen": " c", "rejected": " d"}] * 64)
        name, options = sys.argv[1], {}
        settings = getattr(trl, f"{name}Config")("out", beta=0.1, bf16=True, save_strategy="no")
        if name == "GRPO":
            options["reward_funcs"] = lambda completions, **_: [len(c) for c in completions]
        getattr(trl, f"{name}Trainer")(load(), args=settings, train_dataset=data, **options).train()
    """
    memory = measured(source, name)
    assert memory.gpus[0].parts["weights"] >= 2 * 2 * WEIGHTS
    assert name == "DPO" or memory.lengths[-1] > 256


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "launch",
    [
        "--ranks 8 train.py fsdp",
        "accelerate launch --use_deepspeed --zero_stage 3 --num_processes 8 train.py",
    ],
)
def test_one_process_plays_eight_ranks(launch, write, tmp_path):
    write("""
        options = {"fsdp": True} if "fsdp" in sys.argv else {}
        trainer(load(), rows(64) * 512, **options).train(resume_from_checkpoint=bool(options))
    """)
    done, report = checked(tmp_path, "--gpu", "a10g", *launch.split())
    assert (done.returncode, report["memory"]["ranks"], report["coverage"]["ranks"]) == (0, 8, 2), (
        done.stderr
    )
    state = report["memory"]["gpus"][0]["parts"]["optimizer_state"]
    assert 4 * WEIGHTS / 8 <= state <= 12.1 * WEIGHTS / 8
    assert "Each of 8 GPUs" in done.stdout


@slow
@pytest.mark.exhaustive
def test_a_split_model_has_a_peak_on_each_gpu(measured):
    memory = measured('trainer(load(device_map="auto"), rows(64) * 64).train()', devices=2)
    assert sum(gpu.parts["weights"] for gpu in memory.gpus) == pytest.approx(2 * WEIGHTS, rel=1e-3)
    assert [gpu.index for gpu in memory.gpus] == [0, 1]


@slow
@pytest.mark.exhaustive
def test_flash_attention_makes_no_mask(measured):
    source = """
        model, ids = load(attn_implementation=sys.argv[1]).cuda().model, torch.ones(1, 2**15).long()
        with torch.no_grad():
            model(ids.cuda(), attention_mask=(ids.cumsum(1) > 9).cuda())
    """
    flash, sdpa = (measured(source, name).peak_bytes for name in ("flash_attention_2", "sdpa"))
    assert sdpa - flash > 2 * 2**30


@slow
@pytest.mark.exhaustive
def test_spawned_ranks_talk_to_each_other_and_hold_their_buckets(check, tmp_path):
    done, _ = check(
        """
        import torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("nccl", f"file://{__file__}.store", rank=rank, world_size=2)
            torch.cuda.set_device(rank)
            dist.broadcast_object_list(told := [rank + 5])
            assert told == [5]
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2**14, 2**14).cuda())
            model(torch.ones(2**14).cuda()).sum().backward()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
        """,
        *("--gpu", "l4"),
    )
    assert done.returncode == 0, done.stderr
    peaks = [
        gpu["peak_bytes"]
        for gpu in json.loads((tmp_path / "found.json").read_text())["memory"]["gpus"]
    ]
    assert peaks == pytest.approx([3 * GIB] * 2, rel=0.02)  # weights, gradients and buckets
