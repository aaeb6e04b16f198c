import lightning
import torch
from datasets import load_dataset
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(NAME).train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("validation_loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


def collate(rows):
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor([row["label"] for row in rows])}


lightning.seed_everything(0)  # A spoiled row in the first batch would not be named.
tokenizer, data = AutoTokenizer.from_pretrained(NAME), load_dataset("data/reviews", split="train")
saving = ModelCheckpoint("out", save_last=True)
trainer = lightning.Trainer(devices=1, precision="bf16-mixed", max_epochs=3, callbacks=[saving])
trainer.fit(
    Classifier(),
    DataLoader(data, 8, shuffle=True, collate_fn=collate),
    DataLoader(data.select(range(32)), 8, collate_fn=collate),
    ckpt_path="last",
)
