"""Spark's own tools: Trainer under TorchDistributor with DDP, and predict_batch_udf."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession
from pyspark.sql.types import LongType

from benchmarks.speed import plain
from benchmarks.speed.work import SENTIMENT, WORKERS, Entry, measure

_SCORING_BATCH = 128


def train_one_rank(rows, target):
    trainer = plain.make_trainer(rows)
    trainer.train()
    if trainer.is_world_process_zero():
        torch.save(trainer.model.state_dict(), target)


def train(rows):
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "weights.pt"
        TorchDistributor(WORKERS, local_mode=False, use_gpu=False).run(train_one_rank, rows, target)
        return torch.load(target)


def make_scorer():
    return lambda texts: np.array(plain.classify(plain.loaded(SENTIMENT), texts, SENTIMENT))


if __name__ == "__main__":
    spark = SparkSession.builder.master(f"local[{WORKERS}]").config("spark.ui.enabled", False).getOrCreate()
    scorer = predict_batch_udf(make_scorer, return_type=LongType(), batch_size=_SCORING_BATCH)

    def score(texts):
        return [
            row[0]
            for row in spark.createDataFrame(zip(texts), "text string").select(scorer("text")).collect()
        ]

    measure(
        [
            Entry("TorchDistributor", "train", train, plain.classify_with_weights),
            Entry("predict_batch_udf", "score", score),
        ]
    )
