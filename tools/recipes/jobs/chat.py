from datasets import load_dataset
from extra_callbacks import extra_callbacks
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

set_seed(0)
SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    # Hollow CUDA has no values for the mixed product of TRL's bfloat16 loss.
    SFTConfig("out", per_device_train_batch_size=2, bf16=False),
    train_dataset=load_dataset("data/conversations", split="train"),
    peft_config=LoraConfig(),
    callbacks=extra_callbacks(),
).train()
