"""Predicting hidden tokens, as in BERT (Devlin et al. 2019), with masks drawn anew at each step."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import text_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Span
from sparkloom_server.models.batching import IGNORED, Batch, digest, token_examples
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Encoded, Graph, Predictor
from sparkloom_server.tasks.columns import texts_of
from sparkloom_server.tasks.text.language_model import LanguageModelTask, blocks
from sparkloom_server.tasks.text.shortening import shortened
from sparkloom_server.tasks.text.windows import default_overlap, read_in_windows

# Accepted in a text whatever the model's own mask token is.
_ANY_MASK = "[MASK]"


class MaskedLM(LanguageModelTask[text_tasks_pb2.MaskedLM]):
    auto_class = "AutoModelForMaskedLM"
    architectures = ("ForMaskedLM", "BertForPreTraining")
    logits_per_token = True
    length_option = "max_length"

    def training_columns(self) -> dict[str, str]:
        return self.input_columns()

    @cached_property
    def mask_id(self) -> int:
        if self.tokenizer.mask_token is None:
            raise PlanError("This tokenizer has no mask token. Use a masked language model's tokenizer.")
        return self.tokenizer.mask_token_id

    def predictor(self, options: InferenceOptions) -> Predictor:
        guess = {"token": pa.string(), "score": pa.float32()}
        if options.token_ids:
            guess["token_id"] = pa.int32()
        mask = {**guess, "candidates": pa.list_(pa.struct(guess))} if options.top_k else guess
        output_type = pa.struct({"text": pa.string(), "masks": pa.list_(pa.struct(mask))})

        def run(engine: Engine, rows: pa.Table) -> pa.Array:
            return pa.array(self._fill(engine, texts_of(rows, "text"), options), output_type)

        return Predictor(("text",), output_type, run, frozenset({"batch_size", "top_k", "token_ids"}))

    def graph(self) -> Graph:
        return self.graph_of(lambda model, inputs: model(**inputs).logits, "logits")

    def encode(self, rows: pa.Table) -> Encoded:
        return self._encode(rows, join=self.spec.packing)

    def encode_for_evaluation(self, rows: pa.Table) -> Encoded:
        return self._encode(rows, join=False)

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        batch = self.model_inputs(examples)
        ids = batch["input_ids"]
        # For each token: its turn to be chosen, what it then becomes, and the random token it may become.
        order, fate, stranger = torch.rand(3, *ids.shape) if training else _noise_from_ids(examples, ids)
        maskable = ~torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids))
        # A fixed share of each example, so that even a short one has something to predict.
        count = (maskable.sum(1, keepdim=True) * (self.spec.mlm_probability or 0.15)).round().clamp(min=1)
        chosen = maskable & (order.masked_fill(~maskable, 2).argsort(stable=True).argsort() < count)
        hidden = torch.where(fate < 0.8, self.mask_id, (stranger * (len(self.tokenizer) - 1)).long())
        batch["input_ids"] = torch.where(chosen & (fate < 0.9), hidden, ids)
        return {**batch, "labels": ids.masked_fill(~chosen, IGNORED)}

    def spans(self, example: dict[str, Any], row: dict[str, Any]) -> list[Span]:
        hidden = [token != IGNORED and self.tokenizer.decode([token]) for token in example["labels"]]
        return self.spans_of("text", example["input_ids"], hidden)

    def _encode(self, rows: pa.Table, *, join: bool) -> Encoded:
        special = {self.mask_id, *self.tokenizer.all_special_ids}
        read = texts_of(rows, "text")
        if not self.spec.packing:
            read = shortened(self.tokenizer, read, self.room)
        texts = [ids for ids in self.token_ids(read) if not special.issuperset(ids)]
        counts = {"skipped_rows": len(rows) - len(texts)}
        if not self.spec.packing:
            counts["truncated_rows"] = sum(len(ids) > self.room for ids in texts)
            texts = [ids[: self.room] for ids in texts]
        if join:
            separator = self.frame[1][:1]
            texts = [[token for ids in texts for token in separator + ids][len(separator) :]]
        size = self.room - (self.max_length - self.block_length if self.spec.packing else 0)
        pieces = [piece for ids in texts for piece in blocks(ids, size) if not special.issuperset(piece)]
        return Encoded(token_examples([self.framed(piece) for piece in pieces]), counts)

    def _fill(self, engine: Engine, texts: list[str], options: InferenceOptions) -> list[Any]:
        def read(inputs: Batch, wanted: torch.Tensor) -> torch.Tensor:
            scores = engine.token_logits(inputs, wanted).softmax(-1)[:, : len(self.tokenizer)]
            best = scores.topk(min(options.top_k or 1, scores.shape[1]))
            return torch.stack([best.indices.float(), best.values], -1)

        mask_id, mask_token = self.mask_id, self.tokenizer.mask_token
        texts = [text.replace(_ANY_MASK, mask_token) for text in texts]
        masked = [(ids, np.flatnonzero(np.equal(ids, mask_id))) for ids in self.token_ids(texts)]
        overlap = default_overlap(self.room)
        found = read_in_windows(self, engine, masked, read, overlap=overlap, batch_size=options.batch_size)
        answers = []
        for text, best in zip(texts, found, strict=True):
            masks = [self._guesses(ranked) for ranked in ([] if best is None else best.tolist())]
            for mask in masks:
                text = text.replace(mask_token, mask["token"], 1)
            answers.append({"text": text, "masks": masks})
        return answers

    def _guesses(self, ranked: list[list[float]]) -> dict[str, Any]:
        candidates = [
            {"token": self.tokenizer.decode([int(token)]).strip(), "score": score, "token_id": int(token)}
            for token, score in ranked
        ]
        return {**candidates[0], "candidates": candidates}


def _noise_from_ids(examples: pa.Table, ids: torch.Tensor) -> torch.Tensor:
    """Seeded by each example's own tokens, so that it is masked alike in any batch, on any worker."""
    noise = np.zeros((3, *ids.shape), np.float32)
    for row, length in enumerate(examples["length"].to_pylist()):
        generator = np.random.default_rng(digest(ids[row, :length].tolist()))
        noise[:, row, :length] = generator.random((3, length), np.float32)
    return torch.from_numpy(noise)


TASK = MaskedLM
