"""The recipes. Each runs in a copy of `jobs/`, beside the files that `data.py` writes."""

from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TORCHVISION = "torchvision==0.29.1"  # PyPI's imports only beside the CUDA build of torch


class Recipe(NamedTuple):
    """`fault` is added to the command, beside spoiled data, and a finding must then say `says`.

    `with_callbacks` is the command that takes `extra_callbacks()`, where the framework has a way.
    """

    requirements: list[str]
    command: str
    says: str
    fault: str = ""
    with_callbacks: str | None = None
    flags: str = "--shrink"
    setup: str | None = None


SWIFT = (
    f"swift sft --use_hf true --model {MODEL} --model_type llama --template chatml "
    "--dataset data/conversations/train.jsonl --split_dataset_ratio 0.1 --tuner_type lora "
    "--torch_dtype bfloat16 --gradient_accumulation_steps 2 --output_dir out"
)
TRL = (
    f"sft --model_name_or_path {MODEL} --dataset_name data/conversations --output_dir out "
    "--per_device_train_batch_size 2 --use_peft --lora_target_modules all-linear"
)
RECIPES = {
    "trl": Recipe(
        ["trl==1.21.0"],
        f"trl {TRL}",
        says="flash",
        fault="--attn_implementation flash_attention_2 --bf16 false --dtype float32",
        with_callbacks="python chat.py",
    ),
    "ms-swift": Recipe(
        ["ms-swift==4.6.0"],
        SWIFT,
        says="flash",
        fault="--attn_impl flash_attn --torch_dtype float32 --bf16 false --fp16 false",
        with_callbacks=f"{SWIFT} --external_plugins plugins.py --callbacks losses first second",
    ),
    "axolotl": Recipe(
        ["axolotl==0.19.0", "platformdirs==4.3.8"],
        "axolotl train axolotl.yaml",
        says="flash",
        fault="--bf16 false",
        with_callbacks="python -m axolotl.cli.train axolotl_with_plugin.yaml",
    ),
    "llama-factory": Recipe(
        ["llamafactory==0.9.5", "kernels<0.13", TORCHVISION],
        "llamafactory-cli train llama_factory.yaml",
        says="which has input_ids of length",
        fault="model_name_or_path=distilbert/distilgpt2 template=default cutoff_len=2048 "
        "lora_target=c_attn",
        with_callbacks="python plugins.py llama_factory.yaml",
    ),
    "torchtune": Recipe(
        ["torchtune==0.6.1", "torchao==0.11.0", TORCHVISION],
        "tune run lora_finetune_single_device --config torchtune.yaml",
        says="row 317",
        fault="model.max_seq_len=512",
        flags="",
        setup=f"hf download {MODEL} --local-dir model --include *.json --include *.txt "
        "--include model.safetensors",
    ),
    "sentence-transformers": Recipe(
        ["sentence-transformers==6.3.0"],
        "python embed.py",
        says="row 317",
        with_callbacks="python embed.py",
    ),
    "setfit": Recipe(
        ["setfit==1.2.0", "sentence-transformers==6.3.0"],
        "python few_shot.py",
        says="label 2",
        with_callbacks="python few_shot.py",
        flags="--keep-width",
    ),
    "lightning": Recipe(["lightning==2.6.6"], "python classify.py", says="row 317"),
    "whisper": Recipe(
        ["transformers==5.27.1"],
        "python transcribe.py",
        says="row 79",
        with_callbacks="python transcribe.py",
    ),
}
