"""How well a language model predicts tokens."""

from __future__ import annotations

import math
from types import MappingProxyType

import torch
from torch.nn import functional

from sparkloom_server.evaluation.tallies import FEWEST_ANSWERS, NEXT_TO_NOTHING, Metrics, Tally


class TokenMetrics(Metrics):
    names = ("perplexity", "accuracy")
    divisors = MappingProxyType({"tokens": (*names, "loss")})

    def compute(self, tally: Tally) -> dict[str, float]:
        if "tokens" not in tally:  # The backend gave only texts.
            return {}
        loss = tally["loss"] / tally["tokens"]
        perplexity = math.inf if loss > 700 else math.exp(loss)
        return {"perplexity": perplexity, "accuracy": tally["right"] / tally["tokens"], "loss": loss}

    def guessing(self, tally: Tally) -> str | None:
        loss, uniform = (tally.get(name, math.inf) / tally["tokens"] for name in ("loss", "uniform_loss"))
        if tally["tokens"] >= FEWEST_ANSWERS and loss > (1 - NEXT_TO_NOTHING) * uniform:
            return f"its loss is {loss:.2f}, where picking any token gives {uniform:.2f}"
        return None

    def has_clearly_learned(self, tally: Tally) -> bool:
        return tally["tokens"] >= FEWEST_ANSWERS and tally["loss"] < tally["uniform_loss"] / 2


def token_sums(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    right = logits.gather(1, targets[:, None])[:, 0] == logits.amax(-1)
    loss = functional.cross_entropy(logits, targets, reduction="sum")
    uniform = len(targets) * math.log(logits.shape[-1])
    # Filled in on the device, so that nothing waits for it.
    known = (loss.new_full((), each, dtype=torch.float64) for each in (uniform, len(targets)))
    return torch.stack([loss.detach().double(), *known, right.sum().double()])


def token_tally(sums: torch.Tensor) -> Tally:
    loss, uniform, tokens, right = sums.tolist()
    return {"loss": loss, "uniform_loss": uniform, "tokens": int(tokens), "right": int(right)}
