"""Sparkloom, from the client's call to its result."""

import warnings
from functools import cache, partial

import sparkloom as sl
from benchmarks.serving import stock_server
from benchmarks.speed.work import (
    BATCH,
    CHAT_MODEL,
    DECODING,
    EPOCHS,
    GPT,
    LR,
    PROMPT_NEW_TOKENS,
    SENTIMENT,
    TINY_BERT,
    WORKERS,
    Entry,
    measure,
)
from sparkloom_protos import rules


def entries(loom):
    pretrained = cache(loom.pretrained)

    def train(rows, **options):
        settings = {"epochs": EPOCHS, "batch_size": BATCH, "workers": WORKERS, "learning_rate": LR, **options}
        return loom.train(TINY_BERT, rows, task=sl.TextClassification(), **settings).wait(progress=False)

    def classify(model, texts, **options):
        return [prediction["label"] for prediction in model.predict(texts, **options)]

    def score(texts, **options):
        model = pretrained(SENTIMENT)
        return [model.labels.index(label) for label in classify(model, texts, **options)]

    def generate(decoding, prompts):
        return [answer["text"] for answer in pretrained(GPT).generate(prompts, **decoding)]

    def prompt(precision, chats):
        options = {"max_new_tokens": PROMPT_NEW_TOKENS, "precision": precision}
        return [answer["text"] for answer in pretrained(CHAT_MODEL).generate(chats, **options)]

    # A release that lacks bf16 computes in fp32 in its place.
    bf16 = "bf16" if "bf16" in rules.CHOICES["InferenceOptions.precision"] else "fp32"
    return [
        Entry("Sparkloom", "train", partial(train, strategy=sl.FedAvg()), classify),
        Entry("Sparkloom, waves", "train", partial(train, strategy=sl.FedAvg(), exchange="waves"), classify),
        Entry("Sparkloom, default strategy", "train", train, classify),
        Entry("Sparkloom", "score", score),
        Entry("Sparkloom, int8", "score", partial(score, precision="int8")),
        *(Entry("Sparkloom", work, partial(generate, decoding)) for work, decoding in DECODING.items()),
        Entry("Sparkloom, fp32", "prompt", partial(prompt, "fp32")),
        Entry("Sparkloom, bf16", "prompt", partial(prompt, bf16)),
        Entry("Sparkloom, int8", "prompt", partial(prompt, "int8")),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", sl.TrainingWarning)
    with stock_server(f"local[{WORKERS}]") as (_, url), sl.connect(url) as connection:
        measure(entries(connection))
