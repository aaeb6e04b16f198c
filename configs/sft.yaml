# From the repository root: trainer-plugins sft --config configs/sft.yaml [--simulate]
device_placement: true

model_name_or_path: distilbert/distilgpt2
dataset_name: examples/data/text
output_dir: outputs/sft
per_device_train_batch_size: 2
max_steps: 4
logging_steps: 1
bf16: false
report_to: none
