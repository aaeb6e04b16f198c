# TRL has no PPO script, and no PPOTrainer after 1.12.0. With that version installed, from the
# repository root: python examples/ppo.py --config configs/ppo.yaml
device_placement: true

model_name_or_path: distilbert/distilgpt2
dataset_name: examples/data/preferences
output_dir: outputs/ppo
per_device_train_batch_size: 2
total_episodes: 4
response_length: 8
num_sample_generations: 0
bf16: false
report_to: none
