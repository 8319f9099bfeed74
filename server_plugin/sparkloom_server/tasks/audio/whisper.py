"""Whisper, which writes a transcript token by token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from sparkloom_protos.errors import PlanError
from sparkloom_server.models.batching import IGNORED, Batch, similar_lengths, to_device
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.audio.silence import without_long_pauses

_RECORDINGS_AT_ONCE = {"cpu": 4, "cuda": 32}
# Of all the long recordings of a batch, with their padding.
_WINDOWS_AT_ONCE = 512


@dataclass(frozen=True)
class Prompt:
    """The language and the task that Whisper is told before it writes."""

    # The id of each language's token. Empty for a model that cannot be told a language.
    languages: Mapping[str, int]
    # A token such as "<|de|>", or "" to detect it in each recording.
    language: str
    task: str
    # Older checkpoints give the prompt as token ids.
    forced: list[int]

    @classmethod
    def of(cls, generation: Mapping[str, Any], config: Mapping[str, Any], language: str) -> Prompt:
        """The checkpoint's own as transformers reads it, unless a `language` is given."""
        languages = generation.get("is_multilingual") is not False and generation.get("lang_to_id")
        own_language, task = generation.get("language"), generation.get("task")
        pairs = generation.get("forced_decoder_ids") or config.get("forced_decoder_ids") or ()
        forced = [] if own_language or task else [token for _, token in pairs if token is not None]

        def forced_among(ids: Mapping[str, int] | None) -> str:
            return next((name for name, token in (ids or {}).items() if token in forced), "")

        language = language or (languages and (own_language or forced_among(languages))) or ""
        # A model with no list of languages knows only English.
        if language and _token(language) not in (languages or ["<|en|>"]):
            raise PlanError(f"This model does not know the language {language!r}. Give a code such as 'en'.")
        task = task or forced_among(generation.get("task_to_id")) or "transcribe"
        return cls(languages or {}, language and _token(language), task, forced)

    @property
    def settings(self) -> dict[str, str | None]:
        """For `generate`, or a generation config."""
        code = self.language.strip("<|>")
        language = code if code in _codes().values() else self.language or None
        return {"language": language, "task": self.task} if self.languages else {}


def _token(language: object) -> str:
    name = str(language).lower().strip("<|>")
    return f"<|{_codes().get(name, name)}|>"


def _codes() -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return TO_LANGUAGE_CODE


class Whisper:
    auto_class = "AutoModelForSpeechSeq2Seq"

    def __init__(self, processor: Any, prompt: Prompt, positions: int, *, reads_own_words: bool) -> None:
        """If it `reads_own_words` before a long recording's next window, they would depend on the batch."""
        self._extractor, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self._prompt, self._positions, self._reads_own_words = prompt, positions, reads_own_words

    def transcribe(self, engine: Engine, sounds: list[np.ndarray], batch_size: int) -> list[str]:
        """A long recording is read a window at a time, each from where the last one's words ended."""
        window, rate = self._extractor.n_samples, self._extractor.sampling_rate
        sounds = [without_long_pauses(sound, rate) if len(sound) > window else sound for sound in sounds]
        texts: dict[int, str] = {}
        for rows in self._batches(np.array([len(sound) for sound in sounds]), engine.device, batch_size):
            chosen = [sounds[row] for row in rows]
            inputs = self._long_inputs(chosen) if len(chosen[0]) > window else self._features(chosen)
            written = engine.generate_tokens(
                **to_device(inputs, engine.device), **self._prompt.settings
            ).cpu()
            texts.update(
                zip(rows, self._tokenizer.batch_decode(written, skip_special_tokens=True), strict=True)
            )
        return [texts[row].strip() for row in range(len(sounds))]

    def together(self, sounds: list[np.ndarray], device: torch.device) -> Iterator[np.ndarray]:
        """The numbers of the sounds whose loss takes one pass. Each is padded to a window in any case."""
        return similar_lengths(np.full(len(sounds), self.frames(0)), device, int(device.type == "cpu"))

    def targets(self, transcript: str, samples: int) -> list[int] | None:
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
        if self._prompt.languages and not self._prompt.language:
            with torch.no_grad():
                logits = engine(
                    input_features=features, decoder_input_ids=opening[:, :1], use_cache=False
                ).logits
            known = labels.new_tensor(list(self._prompt.languages.values()))
            opening[:, 1] = known[logits[:, 0, known].argmax(-1)]
        read = torch.cat([opening, labels[:, :-1].clamp(min=0)], 1)
        logits = engine(input_features=features, decoder_input_ids=read, use_cache=False).logits[
            :, -labels.shape[1] :
        ]
        return functional.cross_entropy(
            logits[labels != IGNORED].float(), labels[labels != IGNORED], reduction="sum"
        )

    def loss_as_alone(self, engine: Engine, batch: Batch) -> torch.Tensor:
        return self.loss(engine, to_device(batch, engine.device))

    def _batches(self, lengths: np.ndarray, device: torch.device, batch_size: int) -> Iterator[np.ndarray]:
        """Of short recordings, and then of long ones."""
        size, window = batch_size or _RECORDINGS_AT_ONCE[device.type], self._extractor.n_samples
        short = np.flatnonzero(lengths <= window)
        yield from (short[at : at + size] for at in range(0, len(short), size))
        long = np.argsort(-lengths, kind="stable")[: len(lengths) - len(short)]
        size = 1 if device.type == "cpu" or self._reads_own_words else size
        while len(long):
            count = min(size, max(1, _WINDOWS_AT_ONCE * window // lengths[long[0]]))
            yield long[:count]
            long = long[count:]

    def _long_inputs(self, sounds: list[np.ndarray]) -> Batch:
        """Padded as features, since padded sound would change a recording's last frames."""
        alone = [self._features([sound], truncation=False, padding="longest") for sound in sounds]
        padded = {
            name: pad_sequence([each[name][0].movedim(-1, 0) for each in alone], batch_first=True).movedim(
                1, -1
            )
            for name in alone[0]
        }
        return {**padded, "return_timestamps": True}

    @cached_property
    def _opening(self) -> list[int]:
        """What `generate` puts before a transcript. Without a language, English holds its place."""
        prompt, ids = self._prompt, self._tokenizer.convert_tokens_to_ids
        start, end = ids(["<|startoftranscript|>", "<|notimestamps|>"])
        middle = (
            ids([prompt.language or "<|en|>", f"<|{prompt.task}|>"]) if prompt.languages else prompt.forced
        )
        return [start, *(token for token in middle if token != end), end]

    def _features(self, sounds: list[np.ndarray], **options: Any) -> Batch:
        rate = self._extractor.sampling_rate
        return dict(
            self._extractor(
                sounds, sampling_rate=rate, return_tensors="pt", return_attention_mask=True, **options
            )
        )
