"""Teaches a tiny BERT the rare entities of WNUT-17's posts (Derczynski et al. 2017)."""

import re
from pathlib import Path

from arguments import parse_arguments

import sparkloom as sl


def read_conll(file: Path) -> list[dict]:
    """A word and its tag on each line, and a blank line after each sentence."""
    sentences = re.split(r"\n\s*\n", file.read_text(encoding="utf-8").strip())
    pairs = ([line.split("\t") for line in sentence.split("\n")] for sentence in sentences)
    return [{"words": [word for word, _ in row], "tags": [tag for _, tag in row]} for row in pairs]


arguments = parse_arguments(__doc__, data="wnut17train.conll and emerging.dev.conll")

loom = sl.connect(arguments.remote)
job = loom.train(
    "google/bert_uncased_L-2_H-128_A-2",
    read_conll(arguments.data / "wnut17train.conll"),
    task=sl.TokenClassification(text="words", label="tags"),
    epochs=3,
    workers=1,
    batch_size=32,
    optimizer=sl.AdamW(lr=1e-3),
)
model = job.wait()
print(model.evaluate(read_conll(arguments.data / "emerging.dev.conll")))
print(model.predict(["Taylor Swift is playing in Chicago tonight"])[0]["entities"])
