"""Word and character error rates, by jiwer, without regard to case and punctuation."""

from __future__ import annotations

import math

from sparkloom_server.evaluation.tallies import Metrics, Tally


class TranscriptMetrics(Metrics):
    names = ("wer", "cer")

    def compute(self, tally: Tally) -> dict[str, float]:
        def share(name: str) -> float:
            return tally[name] / tally[f"{name}_of"] if tally.get(f"{name}_of") else math.nan

        return {name: share(name) for name in (*self.names, "loss")}


def transcript_tally(transcripts: list[str], references: list[str]) -> Tally:
    import jiwer

    tidy = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    heard, said = ([" ".join(tidy(text).split()) for text in texts] for texts in (transcripts, references))
    tally = {}
    for name, found in (
        ("wer", jiwer.process_words(said, heard)),
        ("cer", jiwer.process_characters(said, heard)),
    ):
        tally[name] = found.substitutions + found.deletions + found.insertions
        tally[f"{name}_of"] = found.substitutions + found.deletions + found.hits
    return tally
