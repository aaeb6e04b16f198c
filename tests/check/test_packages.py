"""The stand-ins for packages that need a GPU, against the record of each and against its source."""

import json

import pytest
import torch
import transformers

import kit
from tools.packages import __main__ as recorded
from trainer_plugins.simulator._stand_ins.packages.bitsandbytes import four_bits

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    "table", kit.cases(recorded.TABLES, ["deepspeed_jobs", "bitsandbytes_jobs", "liger_jobs"])
)
def test_jobs_end_as_with_the_real_package(table):
    assert recorded.compare(table) == {}


@slow
@pytest.mark.exhaustive
def test_a_sharded_save_on_one_rank_is_a_hang():
    names = "zero_2_saves_its_state_on_one_rank", "fsdp_1_saves_its_weights_on_one_rank"
    assert recorded.compare("two_rank_jobs", names) == {}


@pytest.mark.parametrize("shape", [(64, 64), (3, 50), (7, 9)])
def test_four_bit_weights_survive_a_checkpoint(shape):
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed, state = four_bits.quantize_4bit(weights)
    loaded = four_bits.QuantState.from_dict(state.as_dict(), "cpu")
    error = (four_bits.dequantize_4bit(packed, loaded) - weights).abs().max()
    assert 0 < error <= weights.abs().max() / 14


@slow
@pytest.mark.exhaustive
def test_a_deepspeed_config_is_held_to_the_job_as_written(check, tmp_path):
    transformers.LlamaConfig(vocab_size=kit.VOCABULARY, num_hidden_layers=1).save_pretrained(
        tmp_path
    )
    done, (finding,) = check(
        """
        import kit, transformers
        for total in (10, 11):
            decay = {"type": "WarmupDecayLR", "params": {"total_num_steps": total}}
            zero = {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 4}
            zero |= {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 8}
            zero |= {"scheduler": decay}
            sizes = dict(per_device_train_batch_size=8, gradient_accumulation_steps=4, max_steps=-1)
            model = transformers.AutoModelForCausalLM.from_pretrained(".")
            options = dict(model=model, data=kit.examples(640), num_train_epochs=1, **sizes)
            kit.trainer(None, deepspeed=zero, **options).train()
            print("trained", total)
            del model
            import accelerate; accelerate.state.AcceleratorState._reset_state()
        """,
        *("--shrink", "--ranks=2"),
    )
    assert (done.returncode, "trained 10" in done.stdout) == (1, True), done.stderr
    assert "total_num_steps=11 vs hf num_training_steps (calculated)=10" in finding["problem"]
    assert json.loads((tmp_path / "found.json").read_text())["coverage"]["not_installed"] == [
        "deepspeed"
    ]


@slow
def test_flash_attention_liger_and_vllm_keep_their_packages_rules(check, tmp_path):
    kit.save_checkpoint(tmp_path / "model")
    done, findings = check(
        """
        import datasets, kit, pytest, torch, transformers, trl
        load = lambda **o: transformers.AutoModelForCausalLM.from_pretrained("model", **o).cuda()
        ids, places = torch.tensor([[5, 6, 7, 8]]).cuda(), torch.tensor([[0, 1, 0, 1]]).cuda()
        flash = load(attn_implementation="flash_attention_2", dtype=torch.bfloat16)
        packed, alone = flash(ids, position_ids=places).logits[:, 2:], flash(ids[:, 2:]).logits
        torch.testing.assert_close(packed, alone)
        with pytest.raises(RuntimeError, match="fp16 and bf16"):
            load(attn_implementation="flash_attention_2")(ids)
        with pytest.raises(ValueError, match="is not supported"):
            load(attn_implementation="flash_attention2")
        with pytest.raises(ValueError, match="does not support Flash"):
            config = transformers.MPNetConfig(num_hidden_layers=1)
            transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2")

        kit.trainer(None, model=(model := load()), use_liger_kernel=True, max_steps=1).train()
        assert model(ids, labels=ids).logits is None and model(ids).logits is not None
        assert model.eval()(ids, labels=ids).logits is not None

        def grpo(mode="colocate", **options):
            args = kit.arguments(None, trl.GRPOConfig, use_vllm=True, vllm_mode=mode, **options,
                num_generations=2, max_steps=1)
            prompts = datasets.Dataset.from_dict({"prompt": kit.texts()})
            reward = lambda completions, **_: [float(len(text)) for text in completions]
            trl.GRPOTrainer("model", reward, args, prompts).train()
        grpo(generation_kwargs={"presence_penalty": 1.0}, vllm_enable_sleep_mode=True)
        grpo("server")
        with pytest.raises(TypeError, match="no sampling option do_sample"):
            grpo(generation_kwargs={"do_sample": True})
        with pytest.raises(ValueError, match="fills vLLM's limit"):
            grpo(vllm_max_model_length=2)
        grpo(vllm_tensor_parallel_size=2)
        """
    )
    assert done.returncode == 1, done.stderr
    assert "must divide world size" in findings[-1]["problem"]
    assert "needed on the GPU: flash-attn, liger-kernel, vllm" in done.stdout + done.stderr


@slow
@pytest.mark.parametrize("version", kit.first(1, ["0.36.0", "0.30.0"]))
def test_trl_walks_its_weights_whichever_vllm_is_installed(version, check, tmp_path):
    kit.save_checkpoint(tmp_path / "model")
    (installed := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    done, _ = check(
        """
        import datasets, kit, trl, vllm
        args = kit.arguments(None, trl.GRPOConfig, use_vllm=True, num_generations=2, max_steps=1)
        prompts = datasets.Dataset.from_dict({"prompt": kit.texts()})
        reward = lambda completions, **_: [float(len(text)) for text in completions]
        trainer = trl.GRPOTrainer("model", reward, args, prompts)
        walk, sent = trainer.vllm_generation._iter_named_params, set()
        def record():
            for name, weight in walk():
                sent.add(name)
                yield name, weight
        trainer.vllm_generation._iter_named_params = record
        trainer.train()
        print(vllm.__version__, "got all:", sent == dict(trainer.model.named_parameters()).keys())
        """
    )
    assert done.returncode == 0, done.stderr
    assert f"{version} got all: True" in done.stdout
