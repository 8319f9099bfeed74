"""Sparkloom, from the client's call to its result."""

import tempfile
import warnings
from functools import cache, partial

import sparkloom as sl
from benchmarks.serving import stock_server
from benchmarks.speed.work import (
    BATCH,
    CHAT_MODEL,
    DECODING,
    DISTILBERT,
    EMBEDDER,
    EPOCHS,
    GPT,
    LORA_LR,
    LR,
    PROMPT_NEW_TOKENS,
    SENTIMENT,
    TINY_BERT,
    TUNE_LR,
    WHOLE_BATCH,
    WORKERS,
    Entry,
    measure,
)
from sparkloom_protos import rules


def answer_loss(model, rows):
    """As it is measured for the peers."""
    import transformers

    from benchmarks.speed import plain

    with tempfile.TemporaryDirectory() as folder:
        model.download(folder, progress=False)
        return plain.answer_loss(
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), rows
        )


def entries(loom):
    pretrained = cache(loom.pretrained)

    def train(rows, **options):
        settings = {"epochs": EPOCHS, "batch_size": BATCH, "workers": WORKERS, "learning_rate": LR, **options}
        return loom.train(TINY_BERT, rows, task=sl.TextClassification(), **settings).wait(progress=False)

    def one_epoch(name, task, rows, **options):
        # The peers have no warm-up, which would take a large share of so few steps.
        settings = {"epochs": 1, "global_batch_size": WHOLE_BATCH, "workers": WORKERS, "warmup_steps": 0}
        return loom.train(name, rows, task=task, **settings, **options).wait(progress=False)

    tune = partial(one_epoch, DISTILBERT, sl.TextClassification(), learning_rate=TUNE_LR)
    lora = partial(
        one_epoch, CHAT_MODEL, sl.CausalLM(messages="messages"), lora=sl.LoRA(), learning_rate=LORA_LR
    )

    def embed(texts, **options):
        return pretrained(EMBEDDER).predict(texts, **options)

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
        Entry("Sparkloom", "train", train, classify),
        Entry("Sparkloom, FedAvg", "train", partial(train, strategy=sl.FedAvg()), classify),
        Entry(
            "Sparkloom, FedAvg in waves",
            "train",
            partial(train, strategy=sl.FedAvg(), exchange="waves"),
            classify,
        ),
        Entry("Sparkloom", "tune", tune, classify),
        Entry("Sparkloom, bf16", "tune", partial(tune, precision=bf16), classify),
        Entry("Sparkloom", "lora", lora, answer_loss),
        # It moves a model to OpenVINO after ten seconds of work. The peers convert theirs in the cold call.
        *(
            Entry(name, work, partial(run, **options), untimed_calls=untimed)
            for work, run in (("score", score), ("embed", embed))
            for name, options, untimed in (
                ("Sparkloom", {}, 3),
                ("Sparkloom, bf16", {"precision": bf16}, 5),
                ("Sparkloom, int8", {"precision": "int8"}, 1),
            )
        ),
        *(Entry("Sparkloom", work, partial(generate, decoding)) for work, decoding in DECODING.items()),
        Entry("Sparkloom, fp32", "prompt", partial(prompt, "fp32")),
        Entry("Sparkloom, bf16", "prompt", partial(prompt, bf16)),
        Entry("Sparkloom, int8", "prompt", partial(prompt, "int8")),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", sl.TrainingWarning)
    with stock_server(f"local[{WORKERS}]") as (_, url), sl.connect(url) as connection:
        measure(entries(connection))
