"""The half of CLIP and its kin that gives a text a vector in the space of their images' vectors."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import torch

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.models.batching import Batch, list_array, pad
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.models.precision import Precision
from sparkloom_server.tasks.base import Answers, Predictor
from sparkloom_server.tasks.columns import texts_of
from sparkloom_server.tasks.text.base import TextInferenceTask

# They read the last position, and were trained on texts that are padded to their full length.
_PADDED_TO_THE_END = ("siglip", "siglip2")
_VOCABULARIES = {"tokenizer.json", "vocab.json", "vocab.txt"}


def has_tokenizer(folder: ModelFolder) -> bool:
    return any(name in _VOCABULARIES or name.endswith(".model") for name in folder.names)


def _without_padding(engine: Engine, inputs: Batch) -> torch.Tensor:
    """For int8, whose rounding magnifies the last bits that padding changes. Rows come sorted by length."""
    lengths, counts = inputs["attention_mask"].sum(1).unique_consecutive(return_counts=True)
    groups = zip(inputs["input_ids"].split(counts.tolist()), lengths.tolist(), strict=True)
    parts = (ids[:, :length] for ids, length in groups)
    return torch.cat([engine(input_ids=ids, attention_mask=torch.ones_like(ids)) for ids in parts])


class TextHalf(TextInferenceTask[Any]):
    """Its engine is that of the ImageEmbedding which it belongs to."""

    def predictor(self, options: InferenceOptions) -> Predictor:
        def run(engine: Engine, rows: pa.Table) -> Answers[pa.Array]:
            columns, cut = self.tokenize_rows(texts_of(rows, "text"))
            if self._fills_every_position:
                columns["length"] = pa.repeat(self.max_length, len(rows))
            unpadded = options.precision == Precision.INT8 and not self._fills_every_position
            embed = partial(_without_padding, engine) if unpadded else lambda inputs: engine(**inputs)
            vectors = self.run_in_batches(engine, pa.table(columns), embed, options.batch_size)
            vectors = vectors[:, : options.truncate_dim or None]
            return Answers(list_array(vectors.numpy(), vectors.shape[1]), cut)

        return Predictor(("text",), pa.list_(pa.float32()), run)

    def model_inputs(self, examples: pa.Table) -> Batch:
        if not self._fills_every_position:
            # Not with the pad token, since CLIP may take the highest id of a row for the end of its text.
            mask = super().model_inputs(examples)["attention_mask"]
            return {"input_ids": pad(examples["input_ids"], 0), "attention_mask": mask}
        # The tokenizer knows whether the model was trained with a mask.
        ids = {"input_ids": examples["input_ids"].to_pylist()}
        return dict(self.tokenizer.pad(ids, "max_length", self.max_length, return_tensors="pt"))

    @cached_property
    def _fills_every_position(self) -> bool:
        return self.folder.config["model_type"] in _PADDED_TO_THE_END
