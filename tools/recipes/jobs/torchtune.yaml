output_dir: out
model:
  _component_: torchtune.models.llama3_2.lora_llama3_2
  lora_attn_modules: [q_proj, v_proj]
  lora_rank: 8
  lora_alpha: 16
  apply_lora_to_mlp: false
  vocab_size: 49152
  num_layers: 30
  num_heads: 9
  num_kv_heads: 3
  embed_dim: 576
  intermediate_dim: 1536
  max_seq_len: 8192
tokenizer:
  _component_: torchtune.models.qwen2.qwen2_tokenizer
  path: model/vocab.json
  merges_file: model/merges.txt
  special_tokens_path: model/tokenizer.json
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: model
  checkpoint_files: [model.safetensors]
  output_dir: out
  model_type: LLAMA3_2
resume_from_checkpoint: false
dataset:
  _component_: torchtune.datasets.alpaca_dataset
  source: json
  data_files: data/chats/train.jsonl
seed: 0
shuffle: true
epochs: 1
max_steps_per_epoch: null
batch_size: 1
gradient_accumulation_steps: 1
optimizer: {_component_: torch.optim.AdamW, fused: true, lr: 3.0e-4}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 10
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
device: cuda
dtype: bf16
compile: false
enable_activation_checkpointing: false
metric_logger: {_component_: torchtune.training.metric_logging.DiskLogger, log_dir: out/logs}
