"""Rows about topics, and a large model that sorts them and counts its calls."""

import json
import random
from collections import Counter

from tests.served import refusal, saying
from tests.topics import LABELS, tiny_encoder, topic_rows


def tickets(count, *, first=0, noise=0.03):
    """No two have the same text. In a few, the answer has nothing to do with it."""
    chance, rows = random.Random(first), []
    for number, row in enumerate(topic_rows(count, seed=first), first):
        answer = chance.choice(LABELS) if chance.random() < noise else row["label"]
        rows.append({"id": number, "text": f"{row['text']} {number}", "answer": answer})
    return rows


class Sorter:
    """An answer of None is a refusal."""

    def __init__(self, served, rows, seconds=0.0):
        self._served, self.rows, self._answers = served, {}, {}
        self.add(rows)
        served.reset(seconds, self._answer)

    def add(self, rows):
        self.rows |= {row["id"]: row for row in rows}
        self._answers |= {row["text"]: row["answer"] for row in rows}

    @property
    def asked(self):
        """Without the probes that follow a refusal."""
        return Counter(text for text in self._served.texts if text in self._answers)

    def agreement(self, output):
        return sum(row["prediction"]["text"] == self.rows[row["id"]]["answer"] for row in output) / len(
            output
        )

    def _answer(self, call):
        if call.text not in self._answers:
            return None
        answer = self._answers[call.text]
        return saying(call, json.dumps({"answer": answer})) if answer else refusal(400, "Filtered.")


def asking(**options):
    usual = {"template": "{text}", "choices": list(LABELS), "agreement": 0.9, "seed": 0}
    return {**usual, "student": tiny_encoder().as_uri(), **options}


def inputs(rows):
    return [{"id": row["id"], "text": row["text"]} for row in rows]
