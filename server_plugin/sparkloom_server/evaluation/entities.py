"""The entities that a sequence of tags marks, and how many of them a tagger finds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch.nn import functional

from sparkloom_server.evaluation.tallies import FEWEST_ANSWERS, NEXT_TO_NOTHING, Metrics, Tally, mean_loss

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIES])|([BIESLU])-(.*)", re.DOTALL)


class Entity(NamedTuple):
    label: str
    # Positions among the tags; `end` is one past the last.
    start: int
    end: int


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Reads IOB1, IOB2 and IOBES as the CoNLL script does: a stray I-X starts an entity.

    BILOU is read likewise, and a run of one tag without a prefix is an entity.
    """
    entities: list[Entity] = []
    open_label = None
    for position, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_label = None
            continue
        found = _PREFIXED.fullmatch(tag)
        prefix, label = (found[1] or found[2], found[3] or "_") if found else ("I", tag)
        if label == open_label and prefix in "IEL":
            entities[-1] = entities[-1]._replace(end=position + 1)
        else:
            entities.append(Entity(label, position, position + 1))
        open_label = label if prefix in "BI" else None
    return entities


class EntityMetrics(Metrics):
    names = ("f1", "precision", "recall", "accuracy")
    divisors = MappingProxyType({**Metrics.divisors, "words": (*names, "loss")})

    def compute(self, tally: Tally) -> dict[str, float]:
        """Precision, recall and F1 count whole entities; accuracy and loss count words."""
        return {
            "f1": 2 * tally["hit"] / max(1, tally["truth"] + tally["guessed"]),
            "precision": tally["hit"] / max(1, tally["guessed"]),
            "recall": tally["hit"] / max(1, tally["truth"]),
            "accuracy": tally["right"] / tally["words"],
            "loss": mean_loss(tally, "words"),
        }

    def guessing(self, tally: Tally) -> str | None:
        if tally["truth"] >= FEWEST_ANSWERS and self.compute(tally)["f1"] < NEXT_TO_NOTHING:
            return f"it finds {tally['hit']:,.0f} of {tally['truth']:,.0f} entities"
        return None


def entity_tally(rows: Iterable[tuple[torch.Tensor, torch.Tensor]], tag_names: list[str]) -> Tally:
    """Each row has the logits and the true tag of each of its words. A tag may be one that has no logit."""
    tally = dict.fromkeys(("loss", "unknown", "words", "right", "truth", "guessed", "hit"), 0.0)
    for logits, target in rows:
        guess = logits.argmax(-1)
        truth, guessed = (
            set(find_entities([tag_names[tag] for tag in tags.tolist()])) for tags in (target, guess)
        )
        known = target < logits.shape[1]
        tally["loss"] += functional.cross_entropy(logits[known], target[known], reduction="sum").item()
        tally["unknown"] += int((~known).sum())
        tally["words"] += len(target)
        tally["right"] += int((guess == target).sum())
        tally["truth"] += len(truth)
        tally["guessed"] += len(guessed)
        tally["hit"] += len(truth & guessed)
    return tally
