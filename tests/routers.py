"""Classifiers of `topic_rows` that are made by hand, so that a test knows which is better, and why."""

import random
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

from tests.server.tasks.text.text_models import tiny_config, word_pieces
from tests.topics import LABELS, TOPIC_WORDS, topic_rows

_scratch = tempfile.TemporaryDirectory(prefix="routers-")


@cache
def router(*unknown, labels=LABELS, broken=None):
    """A folder. It counts the topics' words, but for the `unknown` ones. The `broken` one gives NaN."""
    tokenizer = word_pieces()
    config = tiny_config("bert", tokenizer, tags=labels, num_hidden_layers=1, classifier_dropout=0.0)
    # Most vectors are 0, and would otherwise magnify the least step of training.
    config.layer_norm_eps = 1e-3
    model = transformers.AutoModelForSequenceClassification.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(name.endswith("LayerNorm.weight"))
    attention, words = model.bert.encoder.layer[0].attention, model.bert.embeddings.word_embeddings.weight
    for layer in (attention.self.value, attention.output.dense, model.bert.pooler.dense, model.classifier):
        layer.weight.fill_diagonal_(1)
    for number, label in enumerate(labels):
        words[
            tokenizer.convert_tokens_to_ids([w for w in TOPIC_WORDS[label] if w not in unknown]), number
        ] = 1
    if broken:
        words[tokenizer.convert_tokens_to_ids(broken)] = torch.nan
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def weak_router():
    return router("bob", "paris", "rome")


def tickets(count, *, seed=1):
    """Each with a text of its own, and a region that may be null."""
    chance = random.Random(seed)
    return [
        row
        | {"text": f"{row['text']} {''.join(chance.choices('qxzvwjk', k=6))}"}
        | {"region": chance.choice(["north", "<b>south</b>", None])}
        for row in topic_rows(count, seed=seed)
    ]


def logits_by_hand(folder, rows):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    with torch.no_grad():
        return model(**word_pieces()([row["text"] for row in rows], padding=True, return_tensors="pt")).logits
