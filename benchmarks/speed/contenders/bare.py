"""The floor: two one-thread processes with half the rows each, models loaded, no Spark and no averaging."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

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

_GENERATION_BATCH = 32


def train(rows):
    tokenizer, model = plain.tokenizer_of(TINY_BERT), plain.new_classifier().train()
    ids = tokenizer([row["text"] for row in rows], truncation=True, max_length=512)["input_ids"]
    batches = plain.by_length(ids, BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    for epoch in range(EPOCHS):
        for batch in random.Random(epoch).sample(batches, len(batches)):
            labels = torch.tensor([rows[row]["label"] for row in batch])
            model(**plain.padded(tokenizer, ids, batch), labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return [model.state_dict()]


def score(texts):
    return plain.classify(plain.loaded(SENTIMENT), texts, SENTIMENT)


def generate(decoding, prompts):
    tokenizer, model, texts = plain.tokenizer_of(GPT), plain.loaded(GPT, "AutoModelForCausalLM"), {}
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    ids = tokenizer(prompts)["input_ids"]
    for rows in plain.by_length(ids, _GENERATION_BATCH):
        inputs = plain.padded(tokenizer, ids, rows)
        new = model.generate(**inputs, **decoding, pad_token_id=tokenizer.eos_token_id)[
            :, inputs["input_ids"].shape[1] :
        ]
        texts.update(zip(rows, tokenizer.batch_decode(new, skip_special_tokens=True), strict=True))
    return [texts[row] for row in range(len(ids))]


def in_halves(pools, function, inputs):
    size = -(-len(inputs) // len(pools))
    halves = [pool.submit(function, inputs[number * size :][:size]) for number, pool in enumerate(pools)]
    return [output for half in halves for output in half.result()]


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    spread = partial(
        in_halves, [ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) for _ in range(WORKERS)]
    )
    measure(
        [
            Entry(
                "Bare loop",
                "train",
                partial(spread, train),
                lambda halves, texts: plain.classify_with_weights(halves[0], texts),
            ),
            Entry("Bare loop", "score", partial(spread, score)),
            *(
                Entry("Bare loop", work, partial(spread, partial(generate, each)))
                for work, each in DECODING.items()
            ),
        ]
    )
