# From the repository root: trainer-plugins dpo --config configs/dpo.yaml [--simulate]
device_placement:
  keep_on_host: []
  strict: false
  max_copy_mib: 256

model_name_or_path: distilbert/distilgpt2
dataset_name: examples/data/preferences
output_dir: outputs/dpo
per_device_train_batch_size: 2
max_steps: 4
logging_steps: 1
precompute_ref_log_probs: true
bf16: false
report_to: none
