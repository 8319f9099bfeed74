"""transformers' Trainer, in one process with a thread for each worker's core."""

import torch

from benchmarks.speed import plain
from benchmarks.speed.work import WORKERS, Entry, measure


def train(rows):
    trainer = plain.make_trainer(rows)
    trainer.train()
    return trainer.model


if __name__ == "__main__":
    torch.set_num_threads(WORKERS)
    measure([Entry("Trainer", "train", train, plain.classify)])
