"""Ray Train and Ray Data, on loopback."""

import tempfile
from pathlib import Path

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.huggingface.transformers import prepare_trainer
from ray.train.torch import TorchTrainer

from benchmarks.speed import plain
from benchmarks.speed.work import SENTIMENT, WORKERS, Entry, measure

_SCORING_BATCH = 128


def train_one_rank(config):
    trainer = prepare_trainer(plain.make_trainer(config["rows"]))
    trainer.train()
    if trainer.is_world_process_zero():
        torch.save(trainer.model.state_dict(), config["target"])


def train(rows):
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "weights.pt"
        TorchTrainer(
            train_one_rank,
            train_loop_config={"rows": rows, "target": target},
            scaling_config=ScalingConfig(num_workers=WORKERS),
            run_config=RunConfig(storage_path=folder),
        ).fit()
        return torch.load(target)


class Scorer:
    def __call__(self, batch):
        return {
            "row": batch["row"],
            "label": plain.classify(plain.loaded(SENTIMENT), batch["text"], SENTIMENT),
        }


def score(texts):
    rows = ray.data.from_items([{"row": row, "text": text} for row, text in enumerate(texts)])
    pool = ray.data.ActorPoolStrategy(size=WORKERS)
    scored = rows.map_batches(Scorer, batch_size=_SCORING_BATCH, compute=pool, num_cpus=1).take_all()
    return [int(each["label"]) for each in sorted(scored, key=lambda each: each["row"])]


if __name__ == "__main__":
    ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1")
    measure(
        [Entry("Ray Train", "train", train, plain.classify_with_weights), Entry("Ray Data", "score", score)]
    )
