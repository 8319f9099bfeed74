"""How close a model's texts are to their references: generated texts, answers and transcripts.

Where a script has no spaces between words, each character counts as one.
"""

from __future__ import annotations

import math
import re
import string
import unicodedata
from collections import Counter, defaultdict
from functools import cache
from types import MappingProxyType, SimpleNamespace
from typing import Any

import regex

from sparkloom_server.evaluation.tallies import Metrics, Tally

_ROUGE = ("rouge1", "rouge2", "rougeL")
TEXT_METRICS, MAIN_TEXT_METRIC = ("exact_match", *_ROUGE, "bleu", "chrf"), "rougeL"
# Keys of the tally begin with this, apart from those of the task.
_MARK = "texts."
# rouge-score's own words are those of a-z and 0-9.
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*|\p{Line_Break=Complex_Context}")
# Chinese, Japanese, and the scripts whose words only a dictionary can find: Thai, Lao, Khmer, Burmese.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Line_Break=Complex_Context}ー]"
_CHARACTER = regex.compile(_UNSPACED)
_SPACE_BESIDE = regex.compile(rf"(?<={_UNSPACED}) | (?={_UNSPACED})")
_PUNCTUATION = regex.compile(r"\p{P}")
_WITHOUT_SYMBOLS = str.maketrans("", "", string.punctuation)


def text_tally(answers: list[str], references: list[str]) -> Tally:
    """For generated texts, by sacreBLEU and rouge-score."""
    sums = defaultdict[str, float](int)
    for answer, reference in zip(answers, references, strict=True):
        sums["rows"] += 1
        sums["exact_match"] += answer.strip() == reference.strip()
        for name, score in _rouge().score(reference, answer).items():
            sums[name] += score.fmeasure
        # BLEU and chrF are scores of a corpus, from counts of n-grams that add up over its sentences.
        texts = {"bleu": _tokenized_for_bleu(answer, reference), "chrf": [answer, reference]}
        for name, metric in _corpus_metrics().items():
            [counts] = metric._extract_corpus_statistics(texts[name][:1], [texts[name][1:]])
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


def _tokenized_for_bleu(answer: str, reference: str) -> list[str]:
    """Each row's reference picks its tokenizer, so that no row's counts depend on other rows."""
    if _CHARACTER.search(reference):
        return [_bleu_tokenizer("zh")(_spaced(text)) for text in (answer, reference)]
    return [_bleu_tokenizer("13a")(text.rstrip()) for text in (answer, reference)]


@cache
def _bleu_tokenizer(name: str) -> Any:
    from sacrebleu.metrics import BLEU

    return BLEU(tokenize=name).tokenizer


@cache
def _rouge() -> Any:
    from rouge_score import rouge_scorer

    words = SimpleNamespace(tokenize=lambda text: _WORD.findall(_spaced(_folded(text))))
    return rouge_scorer.RougeScorer(_ROUGE, tokenizer=words)


@cache
def _corpus_metrics() -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    return {"bleu": BLEU(tokenize="none", force=True), "chrf": CHRF()}


class AnswerMetrics(Metrics):
    """SQuAD's exact match and F1 (Rajpurkar et al. 2016), with the words and punctuation of any script."""

    names = ("exact_match", "f1")
    divisors = MappingProxyType({"windows": ("loss",)})

    def compute(self, tally: Tally) -> dict[str, float]:
        scores = {name: tally[name] / tally["rows"] for name in self.names}
        return {**scores, "loss": tally["loss"] / max(1, tally["windows"])}


def answer_tally(predicted: list[str], acceptable: list[list[str]]) -> Tally:
    """A row counts its best match. One with no acceptable answer must be given none."""
    rows = [
        (_words(text), list(map(_words, answers or [""])))
        for text, answers in zip(predicted, acceptable, strict=True)
    ]
    return {
        "rows": len(rows),
        "exact_match": sum(words in answers for words, answers in rows),
        "f1": sum(max(_f1(words, each) for each in answers) for words, answers in rows),
    }


def _words(text: str) -> list[str]:
    plain = _spaced(_PUNCTUATION.sub("", _folded(text).translate(_WITHOUT_SYMBOLS)))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def _f1(first: list[str], second: list[str]) -> float:
    return 2 * (Counter(first) & Counter(second)).total() / len(first + second) if first or second else 1.0


class TranscriptMetrics(Metrics):
    """Word and character error rates, by jiwer, without regard to case and punctuation."""

    names = ("wer", "cer")
    divisors = MappingProxyType({"loss_of": ("loss",)})

    def compute(self, tally: Tally) -> dict[str, float]:
        # As in jiwer, where nothing was said each word that was heard counts as one whole error.
        rates = {name: tally[name] / max(1, tally[f"{name}_of"]) for name in self.names}
        return {**rates, "loss": tally["loss"] / tally["loss_of"] if tally.get("loss_of") else math.nan}


def transcript_tally(transcripts: list[str], references: list[str]) -> Tally:
    import jiwer

    heard, said = (
        [_unspaced(_PUNCTUATION.sub("", _folded(text))) for text in texts]
        for texts in (transcripts, references)
    )
    tally = {}
    for name, found in (
        ("wer", jiwer.process_words(list(map(_spaced, said)), list(map(_spaced, heard)))),
        ("cer", jiwer.process_characters(said, heard)),
    ):
        tally[name] = found.substitutions + found.deletions + found.insertions
        tally[f"{name}_of"] = found.substitutions + found.deletions + found.hits
    return tally


def _spaced(text: str) -> str:
    return _CHARACTER.sub(r" \g<0> ", text)


def _unspaced(text: str) -> str:
    """With one space between words, in the scripts that have them."""
    return _SPACE_BESIDE.sub("", " ".join(text.split()))


def _folded(text: str) -> str:
    """In lower case, with each accented letter written in one way."""
    return unicodedata.normalize("NFC", text.lower())
