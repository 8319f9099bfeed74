"""A classification problem that a tiny model with random weights learns in a few steps."""

import random

from tests.tasks.text_models import tiny, word_pieces

TOPIC_WORDS = {"animals": ["cat", "dog"], "people": ["ada", "bob"], "places": ["paris", "rome"]}
_FILLERS = ["the", "sat", "ran", "on", "in", "and", "likes"]


def tiny_encoder(**settings):
    return tiny("bert", "AutoModel", word_pieces, **{"initializer_range": 0.05, **settings})


def topic_rows(count, *, seed=0):
    chance = random.Random(seed)
    rows = []
    for number in range(count):
        label = list(TOPIC_WORDS)[number % len(TOPIC_WORDS)]
        words = chance.choices(TOPIC_WORDS[label], k=2) + chance.choices(_FILLERS, k=chance.randint(0, 5))
        chance.shuffle(words)
        rows.append({"text": " ".join(words), "label": label})
    return rows
