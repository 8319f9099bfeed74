"""What the tasks that read text share."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_server.tasks.base import Batch, Spec, Task
from sparkloom_server.tasks.batching import pad, padding_mask

# For models, such as T5, that state no limit.
_FALLBACK_LENGTH = 512
# What a tokenizer without a limit reports is far above this.
_LONGEST_REAL_LIMIT = 10**8


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def require_text(schema: pa.Schema, role: str) -> None:
    kind = schema.field(role).type
    if not is_text(kind):
        raise DataError(f"The {role} column holds {kind}, not text. Cast it to string, or name another.")


class TextTask(Task[Spec]):
    """A task with a tokenizer. Its message has a field `max_length`."""

    @property
    def tokenizer(self) -> Any:
        return self.folder.tokenizer

    @cached_property
    def max_length(self) -> int:
        config = self.folder.load_config().get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or _LONGEST_REAL_LIMIT
        # RoBERTa and its kin number positions from after the pad token's id.
        if config.model_type.endswith(("roberta", "camembert", "mpnet", "longformer")):
            positions -= 2
        wanted = self.spec.max_length  # type: ignore[attr-defined]
        if wanted > positions:
            raise PlanError(f"max_length is {wanted}, but the model takes at most {positions} tokens.")
        limit = min(positions, self.tokenizer.model_max_length)
        return wanted or (limit if limit < _LONGEST_REAL_LIMIT else _FALLBACK_LENGTH)

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        model: Any = super().load_model(for_training=for_training)
        if getattr(model.config, "pad_token_id", None) is None:
            model.config.pad_token_id = self.tokenizer.pad_token_id
        embeddings = model.get_input_embeddings().weight.shape[0]
        replaced = self.folder.options.HasField("tokenizer") and len(self.tokenizer) != embeddings
        if for_training and (replaced or len(self.tokenizer) > embeddings):
            if self.folder.options.HasField("lora"):
                raise PlanError("This tokenizer needs resized embeddings, which LoRA does not train.")
            model.resize_token_embeddings(len(self.tokenizer), mean_resizing=not replaced)
        return model

    def config_for_training(self) -> dict[str, Any]:
        if not self.folder.options.HasField("tokenizer"):
            return {}
        names = ("pad_token_id", "bos_token_id", "eos_token_id")
        return {name: getattr(self.tokenizer, name) for name in names}

    def save_processor(self, target: Path) -> None:
        self.tokenizer.save_pretrained(target)

    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> tuple[dict[str, pa.Array], int]:
        """The columns input_ids, length and perhaps token_type_ids, and how many rows were cut short."""
        encoded = self.tokenizer(
            texts, pairs, truncation=True, max_length=self.max_length, return_attention_mask=False
        )
        columns = {name: pa.array(rows, pa.list_(pa.int32())) for name, rows in encoded.items()}
        columns["length"] = columns["input_ids"].value_lengths()
        full = np.flatnonzero(columns["length"].to_numpy() == self.max_length)
        if len(full) == 0:
            return columns, 0
        # A row that fills the limit was cut only if a longer limit gives more.
        longer = self.tokenizer(
            [texts[row] for row in full],
            pairs and [pairs[row] for row in full],
            truncation=True,
            max_length=self.max_length + 1,
        )
        return columns, sum(len(ids) > self.max_length for ids in longer["input_ids"])

    def model_inputs(self, examples: pa.Table) -> Batch:
        """Padded on the right, where it leaves every token's position as it would be alone."""
        inputs = {
            "input_ids": pad(examples["input_ids"], self.tokenizer.pad_token_id),
            "attention_mask": padding_mask(examples["input_ids"]),
        }
        if "token_type_ids" in examples.column_names:
            inputs["token_type_ids"] = pad(examples["token_type_ids"], 0)
        return inputs
