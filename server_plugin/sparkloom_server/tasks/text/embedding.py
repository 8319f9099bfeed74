"""A vector for a text, trained on pairs of texts."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import text_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.retrieval import RetrievalMetrics, retrieval_tally
from sparkloom_server.evaluation.tallies import Metrics, Tally
from sparkloom_server.models.batching import (
    Batch,
    digest,
    id_lists,
    list_array,
    token_examples,
)
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Answers, Encoded, Graph, Predictor
from sparkloom_server.tasks.columns import require_text, texts_of
from sparkloom_server.tasks.text.base import TextTask
from sparkloom_server.tasks.text.pooling import MODULES_FILE, Pooling


class Embedding(TextTask[text_tasks_pb2.Embedding]):
    auto_class = "AutoModel"
    objective = "in_batch_negatives"
    in_batch_negatives = True

    @classmethod
    def recognises(cls, config: Mapping[str, Any], file_names: list[str]) -> bool:
        names = config.get("architectures") or ()
        if MODULES_FILE in file_names:
            # Cross-encoders have the file too.
            return not any(name.endswith("ForSequenceClassification") for name in names)
        reads_text = "vocab_size" in config and not config.get("is_encoder_decoder")
        headless = [name for name in names if name.endswith("Model") and "LMHead" not in name]
        return reads_text and bool(headless)

    def input_columns(self) -> dict[str, str]:
        return {"text": self.spec.text or "text"}

    def training_columns(self) -> dict[str, str]:
        negative = {"negative": self.spec.negative} if self.spec.negative else {}
        return {**self.input_columns(), "text_pair": self.spec.text_pair or "text_pair", **negative}

    def settle(self, schema: pa.Schema) -> list[str]:
        for role in self.training_columns():
            require_text(schema, role)
        self.settle_pretrained()
        return []

    def settle_pretrained(self) -> None:
        self.spec.normalize = self.pooling.normalize

    @cached_property
    def pooling(self) -> Pooling:
        normalize = self.spec.normalize if self.spec.HasField("normalize") else None
        return Pooling(self.folder, self.spec.pooling, normalize)

    @cached_property
    def max_length(self) -> int:
        stated = None if self.spec.max_length else self.pooling.text_settings.get("max_seq_length")
        return min(stated, self.positions) if stated else self.checked_length("max_length")

    @property
    def scale(self) -> float:
        return self.spec.scale or 20

    @property
    def scorer(self) -> Metrics:  # type: ignore[override]
        return RetrievalMetrics(self.scale)

    def predictor(self, options: InferenceOptions) -> Predictor:
        def run(engine: Engine, rows: pa.Table) -> Answers:
            ids, cut = self._tokens(rows, "text")
            examples = token_examples(ids)
            vectors = self.run_in_batches(engine, examples, partial(self.logits, engine), options.batch_size)
            return Answers(list_array(vectors.numpy(), vectors.shape[1]), cut)

        return Predictor(("text",), pa.list_(pa.float32()), run)

    def logits(self, engine: Engine, inputs: Batch) -> torch.Tensor:
        """There is no head, so these are the vectors."""
        return self.pooling(engine(**inputs).last_hidden_state, inputs["attention_mask"])

    def graph(self) -> Graph:
        return self.graph_of(self.logits, "sentence_embedding")

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        encoder_only = self.folder.config.get("model_type") in ("t5", "mt5", "umt5")
        loader = "AutoModelForTextEncoding" if encoder_only else self.auto_class
        imposed = self.config_for_training() if for_training else {}
        # Loaded as if for training, because many checkpoints lack BERT's pooler, which goes unused here.
        model = self.folder.load_model(loader, imposed, for_training=True)
        untrained = {name for name in self.folder.new_parameters if not name.startswith("pooler.")}
        if untrained and not for_training and not self.folder.has_adapter:
            raise PlanError(f"The model has no trained weights for {min(untrained)}. Train it first.")
        return self.fit_to_tokenizer(model, for_training)

    def save_processor(self, target: Path) -> None:
        super().save_processor(target)
        hidden_size = self.folder.load_config().get_text_config().hidden_size
        self.pooling.save(target, hidden_size=hidden_size, max_length=self.max_length)

    def encode(self, rows: pa.Table) -> Encoded:
        ids, cut = zip(*(self._tokens(rows, role) for role in self.training_columns()), strict=True)
        columns = dict(zip(self.training_columns(), map(id_lists, ids), strict=True))
        lengths = np.max([column.value_lengths().to_numpy() for column in columns.values()], axis=0)
        counts = {"truncated_rows": int(np.any(cut, axis=0).sum())}
        return Encoded(pa.table({**columns, "length": lengths}), counts)

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        """A role's inputs under its name, and `digests` with a row an example and a column a role."""
        roles = list(self.training_columns())
        inputs = {role: self.model_inputs(pa.table({"input_ids": examples[role]})) for role in roles}
        digests = [[digest(ids) for ids in examples[role].to_pylist()] for role in roles]
        return {**inputs, "digests": torch.tensor(digests).T}

    def vectors(self, engine: Engine, batch: Batch) -> torch.Tensor:
        """By example, then role."""
        return torch.stack([self.logits(engine, batch[role]) for role in self.training_columns()], 1)

    def candidate_vectors(self, engine: Engine, batch: Batch) -> torch.Tensor:
        """As `vectors`, without the first role."""
        return torch.stack(
            [self.logits(engine, batch[role]) for role in list(self.training_columns())[1:]], 1
        )

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        return retrieval_tally(self.vectors(engine, batch), batch["digests"])

    def _tokens(self, rows: pa.Table, role: str) -> tuple[list[list[int]], list[bool]]:
        texts = [self.pooling.prompt + text for text in texts_of(rows, role)]
        if self.pooling.text_settings.get("do_lower_case"):
            texts = [text.lower() for text in texts]
        return self.fitted_ids(texts)


TASK = Embedding
