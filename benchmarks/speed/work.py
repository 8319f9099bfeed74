"""The work that every contender does, and how one reports. Imported in the peers' own environments too."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import data_sets

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT = "distilbert/distilgpt2"
WORKERS, EPOCHS, BATCH, LR, CLASSES = 2, 5, 16, 2e-4, 4
# Uneven stops at the first comma or full stop, which comes after 1 to 60 tokens.
DECODING = {
    "generate": {"max_new_tokens": 20},
    "uneven": {"max_new_tokens": 60, "eos_token_id": [11, 13, 50256]},
}
CHAT_MODEL, PROMPT_NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
DISTILBERT, EMBEDDER = "distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
# Tune and LoRA take one epoch, with this batch over all cores.
WHOLE_BATCH, TUNE_LR, LORA_LR = 32, 5e-5, 1e-3
WORKS = ("train", "tune", "lora", "score", "embed", *DECODING, "prompt")
# The rows that a trained model is judged on.
_TEST_ROWS = {"train": 2000, "tune": 200, "lora": 32}
RESULT_MARK, TURN_MARK = "RESULT ", "WAITING"
# With fewer, Sparkformers leaves a partition empty, and fails on it.
WARM_UP_ROWS = 24


@dataclass(frozen=True)
class Entry:
    name: str
    work: str
    # Timed. Takes rows to train on, and otherwise texts. Gives a model, labels' ids, vectors or texts.
    run: Callable
    # Not timed. From a trained model and texts to labels' ids, or from one and chats to their loss.
    judge: Callable | None = None
    # Calls on all the rows that are made before any is timed.
    untimed_calls: int = 0


def inputs_for(work: str, data: Path, call: int = 0) -> list:
    if work == "prompt":
        return _questions(data, call)
    if work == "lora":
        return data_sets.instructions(data)[:256]
    rows = data_sets.ag_news(data)
    if work in ("train", "tune"):
        return rows[: 1800 if work == "train" else 384]
    if work in ("score", "embed"):
        return [row["text"] for row in rows[: 400 if work == "score" else 1200]]
    return [" ".join(row["text"].split()[: 5 + number % 25]) for number, row in enumerate(rows[:128])]


def _questions(data: Path, call: int) -> list[list[dict]]:
    """Each call has an instruction of its own, so that no cache can serve one from an earlier one."""
    rows = data_sets.banking77(data, "test")
    intents = ", ".join(sorted({row["label"] for row in rows}))
    system = {"role": "system", "content": f"{call}. Answer with the question's intent, one of: {intents}"}
    return [[system, {"role": "user", "content": row["text"]}] for row in rows[::97]]


def measure(entries: list[Entry]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", choices=WORKS)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    work, data, rows = arguments.work, arguments.data, arguments.rows
    chosen = [each for each in entries if each.work == work and arguments.only in each.name]
    first, *later = (inputs_for(work, data, call)[:rows] for call in range(1 + arguments.repeats))
    cold, last, runs = {}, {}, {entry: [] for entry in chosen}
    for entry in chosen:
        cold[entry], _ = _timed(entry.run, first[:WARM_UP_ROWS])
        for _ in range(entry.untimed_calls):
            entry.run(first)
    for inputs in later:
        _wait_for_turn()
        for entry in chosen:
            seconds, last[entry] = _timed(entry.run, inputs)
            runs[entry].append(seconds)
    _wait_for_turn()
    for entry in chosen:
        result = {"name": entry.name, "work": work, "cold": cold[entry], "seconds": runs[entry]}
        if entry.judge:
            result["quality"] = _quality(entry, last[entry], data, rows)
        else:
            result["outputs"] = last[entry]
        print(f"\n{RESULT_MARK}{json.dumps(result)}", flush=True)


def _wait_for_turn() -> None:
    input(f"\n{TURN_MARK}\n")


def _quality(entry: Entry, model: object, data: Path, rows: int | None) -> str:
    every = data_sets.instructions(data) if entry.work == "lora" else data_sets.ag_news(data)
    test = every[-_TEST_ROWS[entry.work] :][:rows]
    if entry.work == "lora":
        return f"loss {entry.judge(model, test):.3f}"
    guesses = entry.judge(model, [row["text"] for row in test])
    return f"{statistics.mean(guess == row['label'] for guess, row in zip(guesses, test, strict=True)):.2%}"


def _timed(run: Callable, inputs: list) -> tuple[float, object]:
    began = time.perf_counter()
    result = run(inputs)
    return time.perf_counter() - began, result
