"""Sparkformers 0.4.0 on the Spark and transformers that it pins."""

from functools import partial

import numpy as np
import torch
from pyspark import SparkContext
from sparkformers.sparkformer import Sparkformer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.speed import plain
from benchmarks.speed.work import (
    BATCH,
    DECODING,
    EPOCHS,
    GPT,
    LR,
    SENTIMENT,
    TINY_BERT,
    WORKERS,
    Entry,
    measure,
)


def wrapped(model, name, loader=AutoModelForSequenceClassification, **tokenizing):
    optimizer = partial(torch.optim.AdamW, lr=LR)
    return Sparkformer(model, plain.tokenizer_of(name), loader, optimizer, tokenizing, num_workers=WORKERS)


def train(rows):
    model = plain.new_classifier()
    columns = (np.array([row[name] for row in rows]) for name in ("text", "label"))
    wrapped(model, TINY_BERT, padding=True, truncation=True, max_length=512).train(
        *columns, epochs=EPOCHS, batch_size=BATCH
    )
    return model


def score(texts):
    return [
        int(logits.argmax())
        for logits in wrapped(plain.loaded(SENTIMENT), SENTIMENT, truncation=True).predict(texts)
    ]


def generate(prompts):
    tokenizer, model = (
        plain.tokenizer_of(GPT),
        wrapped(plain.loaded(GPT, "AutoModelForCausalLM"), GPT, AutoModelForCausalLM),
    )
    wholes = model.generate(prompts, pad_token_id=tokenizer.eos_token_id, **DECODING["generate"])
    pairs = zip(wholes, tokenizer(prompts)["input_ids"], strict=True)
    return [tokenizer.decode(whole[len(prompt) :], skip_special_tokens=True) for whole, prompt in pairs]


if __name__ == "__main__":
    with SparkContext(f"local[{WORKERS}]"):
        name = "Sparkformers"
        measure(
            [
                Entry(name, "train", train, plain.classify),
                Entry(name, "score", score),
                Entry(name, "generate", generate),
            ]
        )
