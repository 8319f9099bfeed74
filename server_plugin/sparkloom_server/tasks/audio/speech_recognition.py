"""The words in a recording."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import audio_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.tallies import Tally
from sparkloom_server.evaluation.texts import TranscriptMetrics, transcript_tally
from sparkloom_server.executor.environment import require_extra
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.batching import IGNORED, Batch, id_lists, pad
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.audio.audio_decoding import MOST_SECONDS, TooLong, decode_audio
from sparkloom_server.tasks.audio.ctc import Ctc, Unspellable, ignore_padding
from sparkloom_server.tasks.audio.silence import is_silent
from sparkloom_server.tasks.audio.whisper import Prompt, Whisper
from sparkloom_server.tasks.base import Answers, Encoded, Predictor, TrainableTask
from sparkloom_server.tasks.columns import files_of, require_files, require_text, texts_of

# A transcript does not say which of its words lie in which window, so training takes one window's worth.
_TRAINED_SECONDS = 30
# Decoded at a time, beside the recording that passes this.
_SECONDS_AT_ONCE = {"cpu": 1000, "cuda": 7200}
_TRANSCRIPT = pa.struct({"text": pa.string()})
_COUNTED_AS: dict[type, str] = {TooLong: "long_recordings", Unspellable: "unspellable_transcripts"}


class SpeechRecognition(TrainableTask[audio_tasks_pb2.SpeechRecognition]):
    architectures = ("ForCTC", "WhisperForConditionalGeneration")
    scorer = TranscriptMetrics()
    separable = True
    usual_epochs = 3

    @property
    def auto_class(self) -> str:  # type: ignore[override]
        return (Whisper if self._is_whisper else Ctc).auto_class

    def input_columns(self) -> dict[str, str]:
        return {"audio": self.spec.audio or "audio"}

    def settle(self, schema: pa.Schema) -> list[str]:
        require_files(schema, "audio")
        require_text(schema, "label")
        self.settle_pretrained()
        return []

    def settle_pretrained(self) -> None:
        if not {"preprocessor_config.json", "processor_config.json"} & set(self.folder.names):
            raise PlanError("The model has no preprocessor_config.json. Name Whisper, or a CTC model.")
        self._check_language(self.spec.language)

    def predictor(self, options: InferenceOptions) -> Predictor:
        self._check_language(options.language)

        def run(engine: Engine, rows: pa.Table) -> Answers:
            texts, errors, held = dict[int, str](), list[str | None](), dict[int, np.ndarray]()
            most = _SECONDS_AT_ONCE[engine.device.type] * self._rate
            for row, file in enumerate(files_of(rows, "audio")):
                errors.append(None)
                try:
                    held[row] = self._sound(file.as_py())
                except RowError as error:
                    errors[row] = str(error)
                if row == len(rows) - 1 or sum(map(len, held.values())) > most:
                    texts |= zip(held, self._transcribe(engine, list(held.values()), options), strict=True)
                    held.clear()
            answers = [{"text": texts[row]} if row in texts else None for row in range(len(rows))]
            return Answers(pa.array(answers, _TRANSCRIPT), errors=errors)

        return Predictor(("audio",), _TRANSCRIPT, run, frozenset({"batch_size", "language"}))

    def load_weights(self, imposed: Mapping[str, Any], *, for_training: bool) -> Any:
        require_extra("audio", "av", "jiwer")
        # SpecAugment draws from NumPy, so a resumed job could not repeat it. Checkpoints lack its vector.
        if not self._is_whisper and "mask_time_prob" in self.folder.config:
            imposed = {**imposed, "mask_time_prob": 0.0, "mask_feature_prob": 0.0}
        model = super().load_weights(imposed, for_training=for_training)
        if for_training and hasattr(model, "freeze_feature_encoder"):
            model.freeze_feature_encoder()
        if self._is_whisper:
            # Saved with the model, so that transformers prompts it in the same way.
            untimed = {"return_timestamps": False} if for_training else {}
            for name, value in {**self._prompt().settings, **untimed}.items():
                setattr(model.generation_config, name, value)
        else:
            ignore_padding(model)
        return model

    def save_processor(self, target: Path) -> None:
        self._processor.save_pretrained(target)

    def encode(self, rows: pa.Table) -> Encoded:
        return self._encode(rows, training=True)

    def encode_for_evaluation(self, rows: pa.Table) -> Encoded:
        return self._encode(rows, training=False)

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        sounds = [self._sound(file.as_py()) for file in examples["audio"]]
        if training:
            return self._batch(sounds, examples["labels"])
        return {"sounds": sounds, "examples": examples}

    def loss(self, engine: Engine, batch: Batch) -> torch.Tensor:
        return self._reader.loss(engine, batch)

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"] != IGNORED).sum(1).clamp(min=1).sum())

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        sounds, examples, losses = batch["sounds"], batch["examples"], Counter[str]()
        labelled = np.flatnonzero(examples["labels"].is_valid().to_numpy())
        for rows in self._reader.together([sounds[row] for row in labelled], engine.device):
            part = self._batch(
                [sounds[row] for row in labelled[rows]], examples["labels"].take(labelled[rows])
            )
            losses.update(
                {"loss": self._reader.loss_as_alone(engine, part).item(), "loss_of": self.weight(part)}
            )
        heard = self._transcribe(engine, sounds, InferenceOptions())
        return {**transcript_tally(heard, texts_of(examples, "label")), **losses}

    @property
    def _is_whisper(self) -> bool:
        return self.folder.config.get("model_type") == "whisper"

    @cached_property
    def _processor(self) -> Any:
        try:
            processor = transformers.AutoProcessor.from_pretrained(
                self.folder.path, trust_remote_code=self.folder.trust_remote_code
            )
            _ = processor.feature_extractor.sampling_rate, processor.tokenizer
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise PlanError(
                f"The model needs a feature extractor and a tokenizer: {str(error).splitlines()[0]}"
            ) from None
        return processor

    @cached_property
    def _reader(self) -> Whisper | Ctc:
        return self._whisper() if self._is_whisper else Ctc(self._processor, self.folder.load_config())

    def _whisper(self, language: str = "") -> Whisper:
        return Whisper(
            self._processor,
            self._prompt(language),
            self.folder.load_config().max_target_positions,
            reads_own_words=bool(self.folder.generation_config.get("condition_on_prev_tokens")),
        )

    def _prompt(self, language: str = "") -> Prompt:
        return Prompt.of(self.folder.generation_config, self.folder.config, language or self.spec.language)

    def _check_language(self, language: str) -> None:
        if self._is_whisper:
            self._prompt(language)
        elif language:
            raise PlanError("Only Whisper takes a language. Leave it out.")

    def _transcribe(self, engine: Engine, sounds: list[np.ndarray], options: InferenceOptions) -> list[str]:
        reader = self._whisper(options.language) if options.language else self._reader
        spoken = {row: sound for row, sound in enumerate(sounds) if not is_silent(sound, self._rate)}
        texts = iter(reader.transcribe(engine, list(spoken.values()), options.batch_size))
        return [next(texts) if row in spoken else "" for row in range(len(sounds))]

    @property
    def _rate(self) -> int:
        return self._processor.feature_extractor.sampling_rate

    def _sound(self, file: bytes | None, most_seconds: float = MOST_SECONDS) -> np.ndarray:
        return decode_audio(file, self._rate, most_seconds)

    def _batch(self, sounds: list[np.ndarray], labels: pa.ChunkedArray) -> Batch:
        return {**self._reader.inputs(sounds), "labels": pad(labels, IGNORED)}

    def _encode(self, rows: pa.Table, *, training: bool) -> Encoded:
        """A row that cannot be trained on is evaluated too, but has no labels and so no loss."""
        require_extra("audio", "av", "jiwer")
        files, kept, labels, lengths = files_of(rows, "audio"), [], [], []
        counts, longest = (
            Counter(skipped_rows=0),
            getattr(self._processor.feature_extractor, "chunk_length", _TRAINED_SECONDS),
        )
        for row, transcript in enumerate(texts_of(rows, "label")):
            try:
                samples = len(self._sound(files[row].as_py(), longest if training else MOST_SECONDS))
                targets = None
                with suppress(*([] if training else [Unspellable])):
                    if samples <= longest * self._rate:
                        targets = self._reader.targets(transcript, samples)
                if targets is None and training:
                    raise TooLong
            except RowError as error:
                counts.update(["skipped_rows", _COUNTED_AS.get(type(error), "corrupt_recordings")])
                continue
            kept.append(row)
            labels.append(targets)
            lengths.append(self._reader.frames(samples))
        chosen = pa.array(kept, pa.int32())
        columns = {"audio": files.take(chosen), "label": rows["label"].take(chosen)}
        return Encoded(
            pa.table({**columns, "labels": id_lists(labels), "length": pa.array(lengths, pa.int32())}), counts
        )


TASK = SpeechRecognition
