from datasets import load_dataset
from extra_callbacks import extra_callbacks
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from transformers.trainer_utils import get_last_checkpoint

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
data = load_dataset("data/pairs", split="train")
args = SentenceTransformerTrainingArguments(
    "out", per_device_train_batch_size=16, bf16=True, eval_strategy="epoch", save_steps=20
)
trainer = SentenceTransformerTrainer(
    model,
    args,
    train_dataset=data,
    eval_dataset=data.select(range(64)),
    loss=CosineSimilarityLoss(model),
    callbacks=extra_callbacks(),
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
model.save_pretrained("out/final")
