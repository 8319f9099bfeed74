"""Finding flipped labels, beside cleanlab: python -m benchmarks.mistakes --data FOLDER

For each seed, 5% of AG News' labels are changed to another class at random. A model is fine-tuned on each
half of those rows, and judges the other half. cleanlab gets the same models' probabilities, from plain
transformers. It needs `pip install cleanlab`. Nothing is timed.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores

import sparkloom as sl
from benchmarks.data_sets import ag_news
from benchmarks.serving import stock_server

MODEL, CLASSES, FLIPPED = "google/bert_uncased_L-2_H-128_A-2", 4, 0.05
MAX_LENGTH, EPOCHS = 64, 3


def with_flips(rows, chance):
    """In a new order. Also says which rows were flipped."""
    rows, flipped = [rows[number] for number in chance.permutation(len(rows))], np.zeros(len(rows), bool)
    flipped[chance.choice(len(rows), round(FLIPPED * len(rows)), replace=False)] = True
    shifts = chance.integers(1, CLASSES, len(rows)) * flipped
    labels = [int(row["label"] + shift) % CLASSES for row, shift in zip(rows, shifts, strict=True)]
    return [{"id": n, "text": row["text"], "label": labels[n]} for n, row in enumerate(rows)], flipped


@torch.inference_mode()
def plain_probabilities(model, rows):
    with tempfile.TemporaryDirectory() as folder:
        model.download(folder, progress=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
        texts, options = [row["text"] for row in rows], {"truncation": True, "max_length": MAX_LENGTH}
        batches = (texts[start : start + 64] for start in range(0, len(texts), 64))
        inputs = (tokenizer(each, padding=True, return_tensors="pt", **options) for each in batches)
        return torch.cat([plain(**each).logits for each in inputs]).double().softmax(-1).numpy()


def ranked_ids(*frames):
    found = [row for frame in frames for row in frame.select("id", "mistake_score").collect()]
    return [row.id for row in sorted(found, key=lambda row: -row.mistake_score)]


def run(loom, rows, seed):
    """How many flips each ranking has in its top 5%."""
    rows, flipped = with_flips(rows, np.random.default_rng(seed))
    halves, top = (rows[: len(rows) // 2], rows[len(rows) // 2 :]), int(flipped.sum())
    task = sl.TextClassification(max_length=MAX_LENGTH)
    models = [
        loom.train(MODEL, half, task=task, epochs=EPOCHS, seed=seed).wait(progress=False) for half in halves
    ]
    unseen, seen = (list(zip(each, halves, strict=True)) for each in (models[::-1], models))
    labels = np.array([row["label"] for row in rows])
    probabilities = np.concatenate([plain_probabilities(*each) for each in unseen])
    issues = find_label_issues(labels, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    ours = ranked_ids(*(model.mistakes(half) for model, half in unseen))
    rankings = {
        "mistakes": ours[:top],
        "get_label_quality_scores": np.argsort(get_label_quality_scores(labels, probabilities))[:top],
        "find_label_issues": issues[:top],
        "mistakes, on its own training rows": ranked_ids(*(one.mistakes(half) for one, half in seen))[:top],
        "find_label_issues, all": issues,
        "mistakes, as many": ours[: len(issues)],
    }
    found = {name: int(flipped[ids].sum()) for name, ids in rankings.items()}
    return {"seed": seed, "flips": top, **found, "issues named": len(issues)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sl.EvaluationWarning)
    with stock_server("local[2]") as (_, url), sl.connect(url) as loom:
        for seed in arguments.seeds:
            print(run(loom, ag_news(arguments.data), seed), flush=True)


if __name__ == "__main__":
    main()
