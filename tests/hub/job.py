"""Fine-tunes models that are named as on the Hub: distilgpt2, and with --t5 also t5-small."""

import sys

import transformers as tf


def train(name, model_class, collator):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [tokenizer(f"Row {i} is one of eight.", truncation=True, max_length=6) for i in range(8)]
    rows = [{**row, "labels": row["input_ids"]} for row in rows]
    args = tf.TrainingArguments(
        "outputs/job",
        per_device_train_batch_size=1,
        max_steps=2,
        save_only_model=True,
        # T5 ignores the count of tokens, yet Trainer would multiply its loss by the ranks.
        average_tokens_across_devices=False,
        report_to="none",
    )
    model = model_class.from_pretrained(name)
    tf.Trainer(model, args, collator, rows, processing_class=tokenizer).train()
    print("trained", name)


train("distilbert/distilgpt2", tf.AutoModelForCausalLM, tf.default_data_collator)
if "--t5" in sys.argv:
    train("google-t5/t5-small", tf.AutoModelForSeq2SeqLM, tf.default_data_collator)
