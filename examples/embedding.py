"""Tunes MiniLM so that a Banking77 question (Casanueva et al. 2020) lies near the name of its intent."""

from pathlib import Path

import pandas as pd
from arguments import parse_arguments

import sparkloom as sl


def read_pairs(file: Path, rows: int) -> pd.DataFrame:
    questions = pd.read_csv(file).sample(rows, random_state=0)
    return questions.assign(intent=questions["category"].str.replace("_", " "))


arguments = parse_arguments(__doc__, data="Banking77's train.csv and test.csv")
held_out = read_pairs(arguments.data / "test.csv", 300)

loom = sl.connect(arguments.remote)
base = loom.pretrained("sentence-transformers/all-MiniLM-L6-v2", task=sl.Embedding(text_pair="intent"))
print("before:", base.evaluate(held_out))
training = read_pairs(arguments.data / "train.csv", 640)
model = loom.train(base, training, epochs=1, batch_size=32, optimizer=sl.AdamW(lr=1e-4)).wait()
print("after:", model.evaluate(held_out))
print("dimensions:", len(model.predict(["My new card has still not come."])[0]))
