"""Teaches a tiny BERT the 77 intents of Banking77's customer questions (Casanueva et al. 2020)."""

import pandas as pd
from arguments import parse_arguments

import sparkloom as sl

arguments = parse_arguments(__doc__, data="Banking77's train.csv and test.csv")

loom = sl.connect(arguments.remote)
job = loom.train(
    "google/bert_uncased_L-2_H-128_A-2",
    pd.read_csv(arguments.data / "train.csv"),
    task=sl.TextClassification(label="category"),
    epochs=3,
    workers=1,
    batch_size=32,
    optimizer=sl.AdamW(lr=1e-3),
)
model = job.wait()
print(model.evaluate(pd.read_csv(arguments.data / "test.csv")))
print(model.predict(["My new card has still not come."]))
