"""Accuracy, precision, recall and F1 of a classifier with one label a row, or several."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from sparkloom_protos.v1.inference_pb2 import Evaluation
from sparkloom_server.evaluation.tallies import Metrics, Tally, hits_by_chance, is_far_from_chance, mean_loss

# A model's own classes go by their ids. A label that it lacks goes by text with no slash in it.
Key = int | str


class ClassMetrics(Metrics):
    names = ("accuracy", "f1", "precision", "recall")

    def brief(self, tally: Tally) -> Tally:
        return {name: value for name, value in tally.items() if not name.startswith("confusion/")}

    def compute(self, tally: Tally) -> dict[str, float]:
        """Precision, recall and F1 are means over the classes that occur or are predicted."""
        keys = {name.split("/")[1] for name in tally if name.startswith(("truth/", "guessed/"))}
        labels = sorted(keys, key=lambda key: (len(key), key))
        truth, guessed, hit = (
            np.array([tally.get(f"{kind}/{label}", 0) for label in labels])
            for kind in ("truth", "guessed", "hit")
        )
        seen = max(1, len(labels))
        return {
            "accuracy": tally["exact"] / tally["rows"],
            "f1": float((2 * hit / np.maximum(truth + guessed, 1)).sum() / seen),
            "precision": float((hit / np.maximum(guessed, 1)).sum() / seen),
            "recall": float((hit / np.maximum(truth, 1)).sum() / seen),
            "loss": mean_loss(tally, "rows"),
        }

    def guessing(self, tally: Tally) -> str | None:
        return hits_by_chance(*_hits_and_chance(tally))

    def has_clearly_learned(self, tally: Tally) -> bool:
        return is_far_from_chance(*_hits_and_chance(tally))


def _hits_and_chance(tally: Tally) -> tuple[float, float, float]:
    """With the number of answers. Chance is the model's own dealt out at random, as in Cohen's kappa."""
    truth = {name.removeprefix("truth/"): n for name, n in tally.items() if name.startswith("truth/")}
    hits = sum(tally.get(f"hit/{label}", 0) for label in truth)
    expected = sum(n * tally.get(f"guessed/{label}", 0) for label, n in truth.items()) / tally["rows"]
    return hits, expected, sum(truth.values())


def class_keys(known: int, unknown: Sequence[object]) -> list[Key]:
    """How a tally names each class, alike in every partition."""
    return [*range(known), *(f"x{json.dumps(label).encode().hex()}" for label in unknown)]


def single_label_tally(logits: torch.Tensor, targets: torch.Tensor, unknown: Sequence[object] = ()) -> Tally:
    """Targets past the last logit stand for the `unknown` labels."""
    keys, known = class_keys(logits.shape[1], unknown), targets < logits.shape[1]
    truth, guesses = ([keys[label] for label in ids.tolist()] for ids in (targets, logits.argmax(-1)))
    hits = [label for label, guess in zip(truth, guesses, strict=True) if label == guess]
    loss = functional.cross_entropy(logits.float()[known], targets[known], reduction="sum")
    pairs = Counter(f"confusion/{label}/{guess}" for label, guess in zip(truth, guesses, strict=True))
    totals = {"rows": len(truth), "exact": len(hits), "loss": loss.item(), "unknown": int((~known).sum())}
    return _class_tally(truth, guesses, hits, **totals, **pairs)


def multi_label_tally(logits: torch.Tensor, targets: torch.Tensor, unknown: Sequence[object] = ()) -> Tally:
    """A row is exact if its whole set of labels is right. The `unknown` labels are the last targets."""
    keys, known = class_keys(logits.shape[1], unknown), targets[:, : logits.shape[1]]
    truth, guesses = targets > 0, functional.pad(logits >= 0, (0, len(unknown)))
    loss = functional.binary_cross_entropy_with_logits(logits.float(), known) * len(targets)
    marked = (marks.nonzero()[:, 1].tolist() for marks in (truth, guesses, truth & guesses))
    return _class_tally(
        *([keys[label] for label in ids] for ids in marked),
        rows=len(targets),
        exact=int((truth == guesses).all(-1).sum()),
        loss=loss.item(),
    )


def add_class_report(
    evaluation: Evaluation, labels: Sequence[object], unknown: Sequence[object], tally: Tally
) -> None:
    """Each class's scores, and which are taken for which. The `unknown` labels follow the model's own."""
    if not any(name.startswith("truth/") for name in tally):
        return
    numbers = {str(key): number for number, key in enumerate(class_keys(len(labels), unknown))}
    for key, label in zip(numbers, [*labels, *unknown], strict=True):
        truth, guessed, hit = (tally.get(f"{kind}/{key}", 0) for kind in ("truth", "guessed", "hit"))
        evaluation.classes.add(
            label=json.dumps(label),
            precision=hit / max(guessed, 1),
            recall=hit / max(truth, 1),
            f1=2 * hit / max(truth + guessed, 1),
            support=truth,
        )
    for name, count in tally.items():
        if name.startswith("confusion/"):
            truth, predicted = (numbers[key] for key in name.split("/")[1:])
            evaluation.confusion.add(truth=truth, predicted=predicted, count=count)


def _class_tally(truth: list[Key], guessed: list[Key], hit: list[Key], **totals: float) -> Tally:
    by_kind = {"truth": truth, "guessed": guessed, "hit": hit}
    return {**totals, **Counter(f"{kind}/{label}" for kind, ids in by_kind.items() for label in ids)}
