"""Whisper, which writes a transcript token by token."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparkloom_protos.errors import PlanError
from sparkloom_server.models.batching import IGNORED, Batch, to_device
from sparkloom_server.models.engine import Engine

_RECORDINGS_AT_ONCE = {"cpu": 4, "cuda": 32}


class Whisper:
    auto_class = "AutoModelForSpeechSeq2Seq"

    def __init__(self, processor: Any, generation: dict[str, Any], language: str, positions: int) -> None:
        self._extractor, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self._languages: dict[str, int] = generation.get("lang_to_id") or {}
        self._language, self._positions = language, positions

    def transcribe(self, engine: Engine, sounds: list[np.ndarray], batch_size: int) -> list[str]:
        """A long recording is read a window at a time, each from where the last one's words ended."""
        is_long = [len(sound) > self._extractor.n_samples for sound in sounds]
        short, size = (
            np.flatnonzero(np.logical_not(is_long)),
            batch_size or _RECORDINGS_AT_ONCE[engine.device.type],
        )
        options = {"language": self._language or None, "task": "transcribe"} if self._languages else {}
        texts: dict[int, str] = {}
        for rows in (
            *(short[at : at + size] for at in range(0, len(short), size)),
            *np.flatnonzero(is_long)[:, None],
        ):
            whole = {"truncation": False, "padding": "longest"} if is_long[rows[0]] else {}
            inputs = to_device(self._features([sounds[row] for row in rows], **whole), engine.device)
            written = engine.generate_tokens(**inputs, **options, return_timestamps=bool(whole))
            texts.update(
                zip(rows, self._tokenizer.batch_decode(written, skip_special_tokens=True), strict=True)
            )
        return [texts[row].strip() for row in range(len(sounds))]

    def targets(self, transcript: str) -> list[int] | None:
        # Whisper writes a space before the first word.
        text = f" {transcript.strip()}".rstrip()
        ids = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]
        return (
            [*ids, self._tokenizer.eos_token_id] if len(self._opening) + len(ids) <= self._positions else None
        )

    def frames(self, samples: int) -> int:
        return self._extractor.nb_max_frames // 2

    def inputs(self, sounds: list[np.ndarray]) -> Batch:
        return {"input_features": self._features(sounds)["input_features"]}

    def loss(self, engine: Engine, batch: Batch) -> torch.Tensor:
        features, labels = batch["input_features"], batch["labels"]
        opening = labels.new_tensor(self._opening).repeat(len(labels), 1)
        if self._languages and not self._language:
            with torch.no_grad():
                logits = engine(
                    input_features=features, decoder_input_ids=opening[:, :1], use_cache=False
                ).logits
            known = labels.new_tensor(list(self._languages.values()))
            opening[:, 1] = known[logits[:, 0, known].argmax(-1)]
        read = torch.cat([opening, labels[:, :-1].clamp(min=0)], 1)
        logits = engine(input_features=features, decoder_input_ids=read, use_cache=False).logits[
            :, -labels.shape[1] :
        ]
        return functional.cross_entropy(
            logits[labels != IGNORED].float(), labels[labels != IGNORED], reduction="sum"
        )

    @cached_property
    def _opening(self) -> list[int]:
        """What `generate` puts before a transcript. Without a language, English holds its place."""
        middle = [language_token(self._language or "en"), "<|transcribe|>"] if self._languages else []
        return self._tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", *middle, "<|notimestamps|>"])

    def _features(self, sounds: list[np.ndarray], **options: Any) -> Batch:
        rate = self._extractor.sampling_rate
        return dict(
            self._extractor(
                sounds, sampling_rate=rate, return_tensors="pt", return_attention_mask=True, **options
            )
        )


def language_token(language: str) -> str:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return f"<|{TO_LANGUAGE_CODE.get(language.lower(), language.lower())}|>"


def check_language(language: str, generation: dict[str, Any]) -> None:
    # A model with no list of languages knows only English.
    if language_token(language) not in (generation.get("lang_to_id") or ["<|en|>"]):
        raise PlanError(f"This model does not know the language {language!r}. Give a code such as 'en'.")
