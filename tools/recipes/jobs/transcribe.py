import wave

import numpy
from datasets import load_dataset
from extra_callbacks import extra_callbacks
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)
from transformers.trainer_utils import get_last_checkpoint

NAME = "openai/whisper-tiny"
processor = WhisperProcessor.from_pretrained(NAME, language="English", task="transcribe")
model = WhisperForConditionalGeneration.from_pretrained(NAME)
model.generation_config.language, model.generation_config.task = "english", "transcribe"


def samples_in(path):
    with wave.open(path) as file:
        return numpy.frombuffer(file.readframes(file.getnframes()), "int16") / 2**15


def collate(rows):
    sounds = [samples_in(row["audio"]) for row in rows]
    batch = processor.feature_extractor(sounds, sampling_rate=16_000, return_tensors="pt")
    text = processor.tokenizer([row["sentence"] for row in rows], padding=True, return_tensors="pt")
    batch["labels"] = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]
    return batch


def count_words(prediction):
    texts = processor.batch_decode(prediction.predictions, skip_special_tokens=True)
    return {"words": sum(len(text.split()) for text in texts)}


data = load_dataset("data/speech", split="train")
args = Seq2SeqTrainingArguments(
    "out",
    per_device_train_batch_size=2,
    max_steps=4000,
    learning_rate=1e-5,
    gradient_checkpointing=True,
    fp16=not extra_callbacks(),  # On hollow CUDA, a step in float16 takes minutes.
    eval_strategy="steps",
    eval_steps=1000,
    save_steps=1000,
    predict_with_generate=True,
    generation_max_length=225,
    remove_unused_columns=False,
)
trainer = Seq2SeqTrainer(
    model,
    args,
    collate,
    train_dataset=data,
    eval_dataset=data.select(range(16)),
    compute_metrics=count_words,
    callbacks=extra_callbacks(),
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
