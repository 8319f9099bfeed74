"""How close generated texts are to their references, by sacreBLEU and rouge-score at their defaults."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any

from sparkloom_server.evaluation.tallies import Tally

_ROUGE = ("rouge1", "rouge2", "rougeL")
# Keys of the tally begin with this, apart from those of the task.
_MARK = "texts."


def text_tally(answers: list[str], references: list[str]) -> Tally:
    sums = defaultdict[str, float](int)
    for answer, reference in zip(answers, references, strict=True):
        sums["rows"] += 1
        sums["exact_match"] += answer.strip() == reference.strip()
        for name, score in _rouge().score(reference, answer).items():
            sums[name] += score.fmeasure
    # BLEU and chrF are scores of a corpus, from counts of n-grams that add up over its sentences.
    for name, metric in _corpus_metrics().items():
        for counts in metric._extract_corpus_statistics(answers, [references]) if answers else ():
            for number, count in enumerate(counts):
                sums[f"{name}.{number}"] += count
    return {_MARK + name: value for name, value in sums.items()}


def text_metrics(tally: Tally) -> dict[str, float]:
    """None if no text was scored."""
    sums = {name.removeprefix(_MARK): value for name, value in tally.items() if name.startswith(_MARK)}
    if not sums:
        return {}
    metrics = {name: sums[name] / sums["rows"] for name in ("exact_match", *_ROUGE)}
    for name, metric in _corpus_metrics().items():
        size = sum(key.startswith(f"{name}.") for key in sums)
        metrics[name] = metric._compute_score_from_stats([sums[f"{name}.{n}"] for n in range(size)]).score
    return metrics


@cache
def _rouge() -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Its own default is the same tokenizer, but logs that through absl, which sets up the root logger.
    return rouge_scorer.RougeScorer(_ROUGE, tokenizer=tokenizers.DefaultTokenizer())


@cache
def _corpus_metrics() -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    return {"bleu": BLEU(force=True), "chrf": CHRF()}
