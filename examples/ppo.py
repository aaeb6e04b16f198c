"""PPO with TRL 1.12.0, from a script whose own parser takes the `device_placement` key.

python examples/ppo.py --config configs/ppo.yaml
"""

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import ModelConfig, ScriptArguments, TrlParser
from trl.experimental.ppo import PPOConfig, PPOTrainer

from trainer_plugins import DevicePlacementArguments

parser = TrlParser((ScriptArguments, PPOConfig, ModelConfig, DevicePlacementArguments))
script_args, training_args, model_args, placement_args = parser.parse_args_and_config()

name = model_args.model_name_or_path
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.add_special_tokens({"pad_token": tokenizer.pad_token or "!"})  # PPO must tell it from EOS
rows = load_dataset(script_args.dataset_name, split="train")
prompts = rows.map(lambda row: tokenizer(row["prompt"]), remove_columns=rows.column_names)

trainer = PPOTrainer(
    args=training_args,
    processing_class=tokenizer,
    model=AutoModelForCausalLM.from_pretrained(name),
    ref_model=None,
    # An untrained head, to keep the example short. Use your reward model here.
    reward_model=AutoModelForSequenceClassification.from_pretrained(name, num_labels=1),
    value_model=AutoModelForSequenceClassification.from_pretrained(name, num_labels=1),
    train_dataset=prompts,
    eval_dataset=prompts,
    callbacks=[placement_args.callback()],
)
trainer.train()
