"""Writing one text from another with an encoder and a decoder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import torch

from sparkloom_protos.v1 import text_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Span
from sparkloom_server.models.backend import Request
from sparkloom_server.models.batching import Batch, token_examples
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Encoded, Predictor
from sparkloom_server.tasks.columns import texts_of
from sparkloom_server.tasks.text import local_backend
from sparkloom_server.tasks.text.base import FALLBACK_LENGTH
from sparkloom_server.tasks.text.chats.cells import Room
from sparkloom_server.tasks.text.language_model import LanguageModelTask
from sparkloom_server.tasks.text.local_backend import Fitted, Questions
from sparkloom_server.tasks.text.prompts.predictors import generation_predictor
from sparkloom_server.tasks.text.shortening import shortened


class Seq2Seq(LanguageModelTask[text_tasks_pb2.Seq2Seq]):
    auto_class = "AutoModelForSeq2SeqLM"
    architectures = ("ForConditionalGeneration", "MarianMTModel", "T5WithLMHeadModel", "BartModel")
    generates_text = True
    cuts_at_max_length = True
    length_option = "max_input_length"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], file_names: list[str]) -> bool:
        # Models that read images or sound have the same class names.
        other_senses = {"text_config", "vision_config", "audio_config", "num_mel_bins"} & config.keys()
        return not other_senses and super().recognises(config, file_names)

    def gives_one_example_a_row(self, schema: pa.Schema, *, blanks: bool) -> bool:
        return True

    def predictor(self, options: InferenceOptions) -> Predictor:
        return generation_predictor(self.folder, ("text",), options)

    def questions(self, request: Request) -> Questions:
        return Questions(lambda _: self._fit(request), self._spell, continued=False)

    def require_references(self) -> None:
        """The labels are those."""

    def references(self, rows: pa.Table) -> list[str | None]:
        return list(texts_of(rows, "label"))

    def logits(self, engine: Engine, inputs: Batch) -> torch.Tensor:
        """Those of the first token that the decoder writes."""
        start = torch.full_like(inputs["input_ids"][:, :1], engine.decoder_start)
        return engine(**inputs, decoder_input_ids=start, use_cache=False).logits[:, 0]

    def encode(self, rows: pa.Table) -> Encoded:
        sources, cut = self._sources(texts_of(rows, "text"))
        # A trained model's tokenizer has the limit of its inputs, which says nothing of targets.
        limit = self.checked_length("max_target_length", self.written_positions, at_least=FALLBACK_LENGTH)
        texts = shortened(self.tokenizer, texts_of(rows, "label"), limit, self.tokenizer.truncation_side)
        self._settle_target_language()
        # With text_target, a translation model's tokenizer uses the target language's tokens.
        targets = self.tokenizer(text_target=texts, verbose=False)["input_ids"]
        for row, ids in enumerate(targets):
            if len(ids) > limit:
                cut[row] = True
                targets[row] = self.tokenizer(
                    text_target=texts[row], truncation=True, max_length=limit
                ).input_ids
        unknown = Counter(unknown_token_rows=sum(map(self.has_unknown, targets)))
        return Encoded(token_examples(sources, labels=targets), {"truncated_rows": sum(cut), **+unknown})

    def spans(self, example: dict[str, Any], row: dict[str, Any]) -> list[Span]:
        source, target = example["input_ids"], example["labels"]
        return [
            *self.spans_of("text", source, [False] * len(source)),
            *self.spans_of("label", target, [True] * len(target)),
        ]

    def fit_to_tokenizer(self, model: Any, for_training: bool) -> torch.nn.Module:
        """Generation must begin as the targets do, as in transformers' translation example."""
        super().fit_to_tokenizer(model, for_training)
        if (language := self._settle_target_language()) is None:
            return model
        generation, target = model.generation_config, self.tokenizer(text_target="a")["input_ids"]
        if target[-1] == language and (for_training or not self._configured_language()):
            # mBART-25 and PLBart move it from the target's end to the decoder's start.
            model.config.decoder_start_token_id = generation.decoder_start_token_id = language
        elif target[0] == language and for_training:
            generation.forced_bos_token_id = language
        return model

    def inputs(self, engine: Engine, batch: Batch) -> Batch:
        shifted = engine.decoder_inputs(batch["labels"], self.tokenizer.pad_token_id)
        return {"decoder_input_ids": shifted, **super().inputs(engine, batch), "use_cache": False}

    def _settle_target_language(self) -> int | None:
        """The id of the language's token, if the tokenizer puts one in targets."""
        if not hasattr(self.tokenizer, "set_tgt_lang_special_tokens"):
            return None
        self.tokenizer.tgt_lang = (
            self.tokenizer.tgt_lang or self._configured_language() or self.tokenizer.src_lang
        )
        frame = self.tokenizer(text_target="")["input_ids"]
        return next((token for token in frame if token != self.tokenizer.eos_token_id), None)

    def _configured_language(self) -> str | None:
        """That of a model which was trained to write one language."""
        codes = getattr(self.tokenizer, "lang_code_to_id", None) or {}
        settings = {**self.folder.config, **self.folder.generation_config}
        starts = (settings.get("decoder_start_token_id"), settings.get("forced_bos_token_id"))
        return next((code for code, token in codes.items() if token in starts), None)

    def _fit(self, request: Request) -> list[Fitted]:
        """The encoder has room of its own."""
        if request.texts:
            return list(zip(*self._sources(request.texts), strict=True))
        room = Room(self.max_length, self.max_length)
        return local_backend.fit_as_plain_text(self, self.framed, request.chats, room, self.spec.prefix)

    def _spell(self, answer: str) -> list[list[int]]:
        self._settle_target_language()
        ids, end = self.tokenizer(text_target=answer, verbose=False)["input_ids"], self.tokenizer.eos_token_id
        return [ids[: ids.index(end) + 1] if end in ids else ids]

    def _sources(self, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
        return self.fitted_ids([self.spec.prefix + text for text in texts])


TASK = Seq2Seq
