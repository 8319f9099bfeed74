"""Models such as wav2vec 2.0, which give a character or a blank for each moment (Graves et al. 2006)."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.batching import IGNORED, Batch, similar_lengths, to_device
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.text.windows import windows

# A long recording is read in windows, each of which answers for its middle.
_WINDOW_SECONDS, _OVERLAP_SECONDS = 30, 10
# The convolutions need some sound to work on.
_SHORTEST_SECONDS = 0.1
_FRAMES_A_SECOND = 50
# For the size of a batch. The convolutions make a frame cost more memory than a token of text.
_TOKENS_A_SECOND = 100
# Their masks hide padding from all but a group norm. Other models convolve or pool over it.
_MASKING_TYPES = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")


class Unspellable(RowError):
    """Without one of its letters or digits, a transcript would teach the model to leave speech out."""


class Ctc:
    auto_class = "AutoModelForCTC"

    def __init__(self, processor: Any, config: Any) -> None:
        self._extractor, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self._config = config
        self._rate: int = self._extractor.sampling_rate

    def transcribe(self, engine: Engine, sounds: list[np.ndarray], batch_size: int) -> list[str]:
        cuts = [
            windows(len(each), _WINDOW_SECONDS * self._rate, _OVERLAP_SECONDS * self._rate) for each in sounds
        ]
        pieces = [
            sound[each.start : each.end] for sound, own in zip(sounds, cuts, strict=True) for each in own
        ]
        found: dict[int, list[int]] = {}
        for rows in self.together(pieces, engine.device, batch_size):
            batch = self.inputs([pieces[row] for row in rows])
            frames = self._own_frames(batch)
            logits = self._logits(engine, to_device(batch, engine.device), masked=frames is not None)
            for place, best in enumerate(logits.argmax(-1).tolist()):
                found[rows[place]] = best if frames is None else best[: frames[place]]
        in_order, texts = (found[row] for row in range(len(pieces))), []
        for own in cuts:
            ids = []
            for (start, end, *borders), best in zip(own, in_order, strict=False):
                first, last = (round((place - start) / (end - start) * len(best)) for place in borders)
                ids += best[first:last]
            texts.append(self._tokenizer.decode(ids).strip())
        return texts

    def together(self, sounds: list[np.ndarray], device: torch.device, most: int = 0) -> Iterator[np.ndarray]:
        """The numbers of the sounds that share each pass. One sound is enough to keep a CPU busy."""
        lengths = np.array([len(sound) for sound in sounds], int)
        if device.type == "cpu":
            yield from np.arange(len(sounds))[:, None]
            return
        kinds = np.zeros_like(lengths) if can_ignore_padding(self._config) else lengths
        for alike in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
            tokens = lengths[alike] * _TOKENS_A_SECOND // self._rate
            yield from (alike[rows] for rows in similar_lengths(tokens, device, most))

    def targets(self, transcript: str, samples: int) -> list[int] | None:
        """None if there are more than frames to give them to."""
        spelled = map(self._spelled, " ".join(unicodedata.normalize("NFC", transcript).split()))
        ids = self._tokenizer(" ".join("".join(spelled).split()), add_special_tokens=False)["input_ids"]
        return ids if len(ids) <= self.frames(samples) else None

    def frames(self, samples: int) -> int:
        return samples * _FRAMES_A_SECOND // self._rate

    def inputs(self, sounds: list[np.ndarray]) -> Batch:
        padded = [
            np.pad(sound, (0, max(0, int(_SHORTEST_SECONDS * self._rate) - len(sound)))) for sound in sounds
        ]
        options = {"padding": True, "return_tensors": "pt", "return_attention_mask": True}
        return dict(self._extractor(padded, sampling_rate=self._rate, **options))

    def loss(self, engine: Engine, batch: Batch) -> torch.Tensor:
        logits, mask = self._logits(engine, batch, masked=False), batch["attention_mask"]
        frames = (mask.sum(1) * logits.shape[1] / mask.shape[1]).ceil().long()
        return self._loss(logits, frames, batch["labels"])

    def loss_as_alone(self, engine: Engine, batch: Batch) -> torch.Tensor:
        """For a batch on the CPU, of sounds that may be `together`."""
        frames, moved = self._own_frames(batch), to_device(batch, engine.device)
        if frames is None:
            return self.loss(engine, moved)
        return self._loss(self._logits(engine, moved, masked=True), frames, moved["labels"])

    def _own_frames(self, batch: Batch) -> torch.Tensor | None:
        """How many of the output's frames are each row's. None if no row is padded to fit another."""
        samples = batch["attention_mask"].sum(1)
        return frames_after(self._config, samples) if samples.min() < samples.max() else None

    def _logits(self, engine: Engine, batch: Batch, *, masked: bool) -> torch.Tensor:
        takes_mask = masked or self._extractor.return_attention_mask
        unread = {"labels"} if takes_mask else {"labels", "attention_mask"}
        return engine(**{name: batch[name] for name in batch.keys() - unread}).logits

    def _loss(self, logits: torch.Tensor, frames: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # A transcript that is too long for its recording has no alignment, and so teaches nothing.
        return functional.ctc_loss(
            logits.float().log_softmax(-1).transpose(0, 1),
            labels[labels != IGNORED],
            frames,
            (labels != IGNORED).sum(1),
            blank=self._tokenizer.pad_token_id,
            reduction="sum",
            zero_infinity=True,
        )

    def _spelled(self, character: str) -> str:
        """In the vocabulary's own case, and without the accents and punctuation that it lacks."""
        parts = unicodedata.normalize("NFKD", character)
        for form in (character, parts, "".join(c for c in parts if not unicodedata.combining(c))):
            for cased in (form, form.upper(), form.lower()):
                if self._characters.issuperset(cased):
                    return cased
        if character.isalnum():
            raise Unspellable(f"The model's vocabulary lacks {character!r}.")
        return ""

    @cached_property
    def _characters(self) -> set[str]:
        tokens = self._tokenizer.get_vocab().keys() - set(self._tokenizer.all_special_tokens)
        return {" ", *"".join(tokens)}


def can_ignore_padding(config: Any) -> bool:
    """Whether each recording of a padded batch can be given the output that it has alone."""
    convolves_padding = getattr(config, "add_adapter", False) or getattr(config, "conv_pos_batch_norm", False)
    is_stock = type(config).__module__.startswith("transformers.")
    return is_stock and config.model_type in _MASKING_TYPES and not convolves_padding


def frames_after(config: Any, samples: Any, layers: int | None = None) -> Any:
    """Those that the first convolutions, or all of them, make of that many samples."""
    for kernel, stride in zip(config.conv_kernel[:layers], config.conv_stride[:layers], strict=True):
        samples = (samples - kernel) // stride + 1
    return samples


def ignore_padding(model: Any) -> None:
    """wav2vec2-base scales each channel by its statistics over all of a row, whatever the mask says."""
    if can_ignore_padding(model.config) and model.config.feat_extract_norm == "group":
        masked = _MaskedNorm()
        model.base_model.register_forward_pre_hook(masked.note_mask, with_kwargs=True)
        model.base_model.feature_extractor.conv_layers[0].layer_norm.register_forward_hook(masked.normalize)


class _MaskedNorm:
    def __init__(self) -> None:
        self._frames: torch.Tensor | None = None

    def note_mask(self, model: Any, _: Any, named: dict[str, Any]) -> None:
        mask, self._frames = named.get("attention_mask"), None
        if mask is not None and len(mask) > 1 and not model.training:
            self._frames = frames_after(model.config, mask.sum(1), 1)[:, None, None]

    def normalize(self, norm: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor | None:
        if (frames := self._frames) is None:
            return None
        padding = torch.arange(output.shape[-1], device=output.device) >= frames
        values = inputs[0].to(torch.float32, copy=True).masked_fill_(padding, 0)
        values.sub_(values.sum(-1, keepdim=True) / frames).masked_fill_(padding, 0)
        variance = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square() / frames
        scale = norm.weight[:, None] * (variance + norm.eps).rsqrt()
        return torch.addcmul(norm.bias[:, None], values, scale).to(output.dtype)
