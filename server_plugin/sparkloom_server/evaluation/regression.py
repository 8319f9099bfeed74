"""The errors of predicted numbers, and how they correlate with the true ones."""

from __future__ import annotations

import math

import torch

from sparkloom_server.evaluation.tallies import FEWEST_ANSWERS, NEXT_TO_NOTHING, Metrics, Tally


class RegressionMetrics(Metrics):
    names = ("mse", "mae", "r2", "pearson")

    def compute(self, tally: Tally) -> dict[str, float]:
        mean = {name: total / tally["rows"] for name, total in tally.items()}
        spread_x, spread_y = mean["xx"] - mean["x"] ** 2, mean["yy"] - mean["y"] ** 2
        covariance = mean["xy"] - mean["x"] * mean["y"]
        return {
            "mse": mean["mse"],
            "mae": mean["mae"],
            "r2": 1 - mean["mse"] / spread_y if spread_y > 0 else math.nan,
            "pearson": covariance / math.sqrt(spread_x * spread_y)
            if min(spread_x, spread_y) > 0
            else math.nan,
            "loss": mean["mse"],
        }

    def guessing(self, tally: Tally) -> str | None:
        r2 = self.compute(tally)["r2"]
        if tally["rows"] >= FEWEST_ANSWERS and r2 < NEXT_TO_NOTHING:
            return f"its r2 is {r2:.2f}, where always answering the mean gives 0"
        return None


def regression_tally(logits: torch.Tensor, targets: torch.Tensor) -> Tally:
    x, y = logits[:, 0].double(), targets.double()
    sums = {
        "x": x,
        "y": y,
        "xx": x * x,
        "yy": y * y,
        "xy": x * y,
        "mae": (x - y).abs(),
        "mse": (x - y) ** 2,
    }
    return {"rows": len(y), **{name: values.sum().item() for name, values in sums.items()}}
