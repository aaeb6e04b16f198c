from datasets import load_dataset
from extra_callbacks import extra_callbacks
from setfit import SetFitModel, Trainer, TrainingArguments, sample_dataset
from sklearn.metrics import accuracy_score

data = load_dataset("data/reviews", split="train")
model = SetFitModel.from_pretrained(
    "sentence-transformers/all-MiniLM-L6-v2",
    use_differentiable_head=True,
    head_params={"out_features": 2},
)
trainer = Trainer(
    model,
    TrainingArguments(batch_size=(16, 8), num_epochs=(1, 2)),
    train_dataset=sample_dataset(data, num_samples=16),
    eval_dataset=data.select(range(64)),
    metric=lambda predicted, labels: {"accuracy": accuracy_score(labels, predicted)},
    callbacks=extra_callbacks(),
)
trainer.train()
print(trainer.evaluate())
