"""Trains a small classifier of support messages on a private local server, and uses it.

The messages in demo_messages.csv were written and labelled by a language model.
"""

import csv
from pathlib import Path

import sparkloom as sl

with (Path(__file__).parent / "demo_messages.csv").open(newline="", encoding="utf-8") as file:
    rows = list(csv.DictReader(file))
held_out = rows[::5]
training = [row for row in rows if row not in held_out]

with sl.connect("local") as loom:
    job = loom.train(
        "google/bert_uncased_L-2_H-128_A-2",
        training,
        task=sl.TextClassification(text="message", label="team"),
        name="support",
        epochs=25,
        batch_size=8,
        workers=2,
        optimizer=sl.AdamW(lr=1e-3),
        strategy=sl.FedAvg(sync_every=4),
    )
    model = job.wait()

    messages = ["I was charged twice this month", "My parcel never arrived", "The app crashes when I open it"]
    for message, prediction in zip(messages, model.predict(messages), strict=True):
        print(f"{prediction['label']:<10} {prediction['score']:.2f}  {message}")
    print(f"accuracy on {len(held_out)} held-out messages: {model.evaluate(held_out)['accuracy']:.0%}")
