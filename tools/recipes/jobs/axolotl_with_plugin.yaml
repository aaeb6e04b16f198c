base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: data/chats/train.jsonl
    type: alpaca
output_dir: out
auto_resume_from_checkpoints: true
adapter: lora
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true
sequence_len: 128
sample_packing: true
sample_packing_sequentially: true
dataset_num_proc: 1
micro_batch_size: 1
gradient_accumulation_steps: 2
num_epochs: 2
saves_per_epoch: 2
optimizer: adamw_torch
learning_rate: 0.0002
bf16: auto
attn_implementation: sdpa
plugins: [plugins.ExtraCallbacks]
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
