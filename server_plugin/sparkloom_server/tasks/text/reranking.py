"""A score for a query and a passage, from a cross-encoder."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from torch.nn import functional

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1 import text_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.ranking import RankingMetrics
from sparkloom_server.evaluation.tallies import Tally, finite_tally
from sparkloom_server.executor.failures import NotFinite
from sparkloom_server.models.batching import Batch, as_struct
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Answers, Encoded, Graph, Predictor
from sparkloom_server.tasks.columns import is_number, require_text, texts_of
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.text.sentence_models.task import SentenceTask
from sparkloom_server.tasks.text.sentence_models.vetting import CLASSES, MODULES_FILE, RERANKER


class Reranking(SentenceTask[text_tasks_pb2.Reranking]):
    kind = RERANKER
    output = "scores"
    separable = True
    # The passages of a query are ranked together.
    split_roles = ("text",)
    scorer = RankingMetrics()

    @classmethod
    def recognises(cls, config: Mapping[str, Any], file_names: list[str]) -> bool:
        """A cross-encoder with several outputs, as for inference between sentences, is a classifier."""
        settings = config.get("sentence_transformers")
        if not _classifies(config):
            return isinstance(settings, dict) and settings.get("model_type") == RERANKER
        marked = settings or config.get("sbert_ce_default_activation_function") or MODULES_FILE in file_names
        return bool(marked) and len(Labels.from_config(config)) == 1

    def input_columns(self) -> dict[str, str]:
        return {"text": self.spec.text or "text", "text_pair": self.spec.text_pair or "text_pair"}

    def settle(self, schema: pa.Schema) -> list[str]:
        require_text(schema, *self.input_columns())
        if not (is_number(kind := schema.field("label").type) or pa.types.is_boolean(kind)):
            raise DataError(
                f"The label column holds {kind}. It must be a boolean, or a number such as 0 or 1."
            )
        _ = self.vetted  # Refuses the model when its job is submitted.
        self.settle_chat()
        return []

    def settle_pretrained(self) -> None:
        if self.vetted.transformer_task == CLASSES:
            _require_outputs(len(Labels.from_config(self.folder.config)))
        super().settle_pretrained()

    def adjust(self, model: Any) -> None:
        # The library has no single score for two outputs. Ours is the second one's probability.
        softmax_of_two = isinstance(model.activation_fn, torch.nn.Softmax) and model.num_labels == 2
        if softmax_of_two or not self.vetted.names_activation:
            model.activation_fn = torch.nn.Sigmoid()
        if isinstance(model.activation_fn, torch.nn.Module):
            model.activation_fn.requires_grad_(False).eval()

    def predictor(self, options: InferenceOptions) -> Predictor:
        def run(engine: Engine, rows: pa.Table) -> Answers:
            prompt = self.prompt_named(options.prompt if options.HasField("prompt") else None)
            columns, cut = self._tokens(rows, prompt)
            score = partial(self.answer, engine, prompt=prompt)
            logits = self.run_in_batches(engine, pa.table(columns), score, options.batch_size)
            # A sigmoid would hide it.
            if not logits.isfinite().all():
                raise NotFinite
            return Answers(as_struct({"score": pa.array(self._activated(logits).numpy())}), cut)

        honoured = frozenset({"batch_size", "prompt"})
        return Predictor(("text", "text_pair"), pa.struct({"score": pa.float32()}), run, honoured, 2)

    def logits(self, engine: Engine, inputs: Batch) -> torch.Tensor:
        return self.answer(engine, inputs, "")

    def graph(self) -> Graph:
        prompt = self.prompt_named(None)
        return self.graph_for(prompt, lambda logits: (logits, self._activated(logits)), ("logits", "score"))

    def config_for_training(self) -> dict[str, Any]:
        config = self.folder.config
        has_one_output = _classifies(config) and len(Labels.from_config(config)) == 1
        if has_one_output or self.vetted.transformer_task != CLASSES:
            return super().config_for_training()
        head = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}, "problem_type": None}
        return {**super().config_for_training(), **head}

    def encode(self, rows: pa.Table) -> Encoded:
        columns, cut = self._tokens(rows, self.prompt_named(None))
        queries = [xxhash.xxh64_intdigest(text.encode()) >> 1 for text in texts_of(rows, "text")]
        relevance = np.maximum(rows["label"].cast(pa.float64(), safe=False).to_numpy(), 0).astype(np.float32)
        return Encoded(
            pa.table({**columns, "query": queries, "labels": relevance}), {"truncated_rows": sum(cut)}
        )

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        more = {name: torch.tensor(examples[name].to_numpy()) for name in ("query", "labels")}
        return {**self.model_inputs(examples), **more}

    def loss(self, engine: Engine, batch: Batch) -> torch.Tensor:
        return _loss(self._log_odds(engine, batch), batch["labels"])

    def weight(self, batch: Batch) -> float:
        return len(batch["labels"])

    def _log_odds(self, engine: Engine, batch: Batch) -> torch.Tensor:
        inputs = {name: batch[name] for name in batch.keys() - {"query", "labels"}}
        return _log_odds(self.answer(engine, inputs, self.prompt_named(None)))

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        log_odds = self._log_odds(engine, batch)
        scored = zip(batch["query"].tolist(), log_odds.tolist(), batch["labels"].tolist(), strict=True)
        loss = _loss(log_odds, batch["labels"]).item()
        return {"loss": loss, "scored": list(map(list, scored)), **finite_tally(log_odds)}

    def _tokens(self, rows: pa.Table, prompt: str) -> tuple[dict[str, pa.Array], list[bool]]:
        return self.tokens(texts_of(rows, "text"), texts_of(rows, "text_pair"), prompt)

    def _activated(self, logits: torch.Tensor) -> torch.Tensor:
        return self.pipeline.model.activation_fn(_log_odds(logits)[:, None])[:, 0]


def _classifies(config: Mapping[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def _require_outputs(outputs: int) -> None:
    if outputs > 2:
        raise PlanError(f"A cross-encoder has one or two outputs, and this model has {outputs}.")


def _loss(log_odds: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
    """Grades above 1 count as 1."""
    return functional.binary_cross_entropy_with_logits(log_odds, relevance.clamp(max=1), reduction="sum")


def _log_odds(logits: torch.Tensor) -> torch.Tensor:
    _require_outputs(logits.shape[1])
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


TASK = Reranking
