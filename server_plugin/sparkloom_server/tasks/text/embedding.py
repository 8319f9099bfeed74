"""A vector for a text, trained on pairs of texts and on their negatives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.nn import functional

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.ranking import CorrelationMetrics
from sparkloom_server.evaluation.retrieval import NO_TEXT, RetrievalMetrics, retrieval_tally
from sparkloom_server.evaluation.tallies import Metrics, Tally, finite_tally
from sparkloom_server.models.backend import Embedder
from sparkloom_server.models.batching import Batch, digest, ragged_array, similar_lengths, upload
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Encoded
from sparkloom_server.tasks.columns import is_list, is_number, is_text, require_text, texts_of
from sparkloom_server.tasks.text.sentence_models import library
from sparkloom_server.tasks.text.sentence_models.embedding_model import EmbeddingModel
from sparkloom_server.tasks.text.sentence_models.negatives import (
    negative_columns,
    negatives_of,
    require_negatives,
)

_PAIR = ("text", "text_pair")


class Embedding(EmbeddingModel):
    texts_per_example = 2
    usual_epochs = 3

    @classmethod
    def has_negatives(cls, spec: Any) -> bool:
        return not spec.score

    @classmethod
    def usual_negatives(cls, spec: Any) -> int:
        return len(negative_columns(spec)) + spec.mine_negatives

    @property
    def negatives_to_mine(self) -> int:  # type: ignore[override]
        return self.spec.mine_negatives

    @property
    def objective(self) -> str:  # type: ignore[override]
        return "cosent" if self.spec.score else "in_batch_negatives"

    @property
    def nullable_roles(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(negative_columns(self.spec))

    def training_columns(self) -> dict[str, str]:
        negatives = negative_columns(self.spec)
        if self.spec.score and (negatives or self.spec.mine_negatives):
            raise PlanError(
                "Embedding trains on scored pairs or with negatives. Leave out score, or else "
                f"{'negative' if negatives else 'mine_negatives'}."
            )
        more = {"score": self.spec.score} if self.spec.score else negatives
        return {**self.input_columns(), "text_pair": self.spec.text_pair or "text_pair", **more}

    def evaluation_columns(self, named: Mapping[str, str]) -> dict[str, str]:
        """A named `negative` takes the place of all the model's columns of negatives."""
        replaced = negative_columns(self.spec).keys() - named.keys() if "negative" in named else ()
        return {
            role: name for role, name in super().evaluation_columns(named).items() if role not in replaced
        }

    def settle(self, schema: pa.Schema) -> list[str]:
        require_text(schema, *_PAIR)
        require_negatives(schema)
        if self.spec.score and not is_number(kind := schema.field("score").type) and kind != pa.bool_():
            raise DataError(f"The score column holds {kind}, not numbers.")
        self.settle_chat()
        self._settle_pooling()
        return []

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        if for_training and self.spec.matryoshka:
            with library.changed(self.pipeline.model, truncate_dim=None):
                width = self.pipeline.model.get_embedding_dimension()
            if width and (widest := max(self.spec.matryoshka)) > width:
                raise PlanError(
                    f"matryoshka names {widest:,}, but this model's vectors have {width:,} values."
                )
        return super().load_model(for_training=for_training)

    @property
    def scale(self) -> float:
        return self.spec.scale or 20

    def loss_widths(self, whole: int) -> list[int]:
        """The whole vector is always among them, as `predict` gives it unless told otherwise."""
        return sorted({*self.spec.matryoshka, whole})

    @property
    def scorer(self) -> Metrics:  # type: ignore[override]
        return CorrelationMetrics() if self.spec.score else RetrievalMetrics(self.scale)

    def loss_terms(self) -> object:
        return self.scale

    def encode(self, rows: pa.Table) -> Encoded:
        """A lone column of texts gives each example one negative, and any others a list of them."""
        negatives = negatives_of(rows)
        texts = {role: [[text] for text in texts_of(rows, role)] for role in _PAIR}
        is_lone = rows.column_names[2:] == ["negative"] and is_text(rows["negative"].type)
        if is_lone:
            # Users' hooks count on one a row. A row's own match stands in for none, as the loss ignores it.
            texts["negative"] = [
                own or match for own, match in zip(negatives, texts["text_pair"], strict=True)
            ]
        elif self.usual_negatives(self.spec):
            texts["negative"] = negatives
        columns, lengths, cut = {}, np.zeros(len(rows), np.int32), np.zeros(len(rows), bool)
        for role, by_row in texts.items():
            counts = np.array(list(map(len, by_row)))
            tokens, owners = self._tokenized(by_row, role), np.repeat(np.arange(len(rows)), counts)
            np.maximum.at(lengths, owners, tokens["length"].to_numpy())
            cut[owners[tokens["cut"].to_numpy()]] = True
            for name, column in self._token_columns(role, with_types=any(self._token_types or ())).items():
                values = tokens[name].combine_chunks()
                columns[column] = values if role in _PAIR or is_lone else ragged_array(values, counts)
        if self.spec.score:
            columns["labels"] = rows["score"].cast(pa.float64(), safe=False)
        found = {"truncated_rows": int(cut.sum())}
        if total := sum(map(len, negatives)):
            found["negatives"] = total
        return Encoded(pa.table({**columns, "length": lengths}), found)

    def encode_for_evaluation(self, rows: pa.Table) -> Encoded:
        encoded = self.encode(rows)
        return Encoded(encoded.examples, {"truncated_rows": encoded.counts["truncated_rows"]})

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        """A role's inputs under its name, with the negatives row after row. Then `labels`, or `digests`."""
        batch: Batch = {}
        digests: list[list[int]] = [[] for _ in range(len(examples))]
        for role in (each for each in (*_PAIR, "negative") if each in examples.column_names):
            named = self._token_columns(role, with_types=f"{role}_types" in examples.column_names)
            tokens, owners = {name: examples[each] for name, each in named.items()}, np.arange(len(examples))
            if is_list(examples[role].type.value_type):
                owners = np.repeat(owners, pc.list_value_length(examples[role]).to_numpy())
                tokens = {name: pc.list_flatten(column) for name, column in tokens.items()}
            if len(owners):
                batch[role] = inputs = self.model_inputs(pa.table(tokens))
                if self._token_types is not None:
                    inputs.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
            for row, ids in zip(owners, tokens["input_ids"].to_pylist(), strict=True):
                digests[row].append(digest(ids))
        if self.spec.score:
            return {**batch, "labels": torch.tensor(examples["labels"].to_numpy())}
        return {**batch, "digests": _padded(digests)}

    def vectors(self, engine: Engine, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Of the texts, matches and negatives. As in the library, training ignores truncate_dim."""
        matches, negatives = self.candidate_vectors(engine, batch)
        return self._vectors_of(engine, batch, "text"), matches, negatives

    def candidate_vectors(self, engine: Engine, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        matches = self._vectors_of(engine, batch, "text_pair")
        return matches, self._vectors_of(engine, batch, "negative") if "negative" in batch else matches[:0]

    def mining_vectors(self, engine: Engine, texts: list[str], role: str) -> tuple[torch.Tensor, np.ndarray]:
        """As the loss would see the texts, and for each a digest of its tokens."""
        prompt = self._prompt(role)
        tokens = pa.table(self.tokens(texts, None, prompt)[0])
        vectors = self.run_in_batches(engine, tokens, lambda inputs: self._embed(engine, inputs, prompt))
        return vectors, np.array(list(map(digest, tokens["input_ids"].to_pylist())))

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        width = self.pipeline.model.truncate_dim
        texts, matches, negatives = (each[:, :width].cpu() for each in self.vectors(engine, batch))
        pairs = torch.stack([texts, matches], 1)
        if self.spec.score:
            return _scored_tally(pairs, batch["labels"].cpu())
        digests = batch["digests"].cpu()
        own = negatives.split((digests[:, 2:] != NO_TEXT).sum(1).tolist())
        return retrieval_tally([torch.cat(each) for each in zip(pairs, own, strict=True)], digests)

    def tally_answers(self, backend: Embedder, rows: pa.Table) -> tuple[Tally, list[str]]:
        def ask(texts: list[str], role: str) -> list[tuple[pa.Scalar, str | None]]:
            answers = self._ask(backend, pa.table({role: texts}), role, InferenceOptions())
            return list(zip(answers.values, answers.errors or [None] * len(texts), strict=True))

        texts = texts_of(rows, "text")
        others = [
            [match, *own] for match, own in zip(texts_of(rows, "text_pair"), negatives_of(rows), strict=True)
        ]
        firsts, rest = ask(texts, "text"), iter(ask([text for own in others for text in own], "text_pair"))
        kept, vectors, faults = [], [], []
        for row, (first, own) in enumerate(zip(firsts, others, strict=True)):
            values, errors = zip(first, *(next(rest) for _ in own), strict=True)
            if any(errors):
                faults.append(next(filter(None, errors)))
            else:
                kept.append(row)
                vectors.append(torch.from_numpy(np.stack([each.values.to_numpy() for each in values])))
        if not kept:
            return {}, faults
        if self.spec.score:
            scores = rows["score"].take(kept).cast(pa.float64(), safe=False)
            return _scored_tally(torch.stack(vectors), torch.tensor(scores.to_numpy())), faults
        digests = [[digest(list(text.encode())) for text in (texts[row], *others[row])] for row in kept]
        return retrieval_tally(vectors, _padded(digests)), faults

    def _tokenized(self, by_row: list[list[str]], role: str) -> pa.Table:
        """A row for each text. Many examples may share a negative, which is tokenized once."""
        numbers: dict[str, int] = {}
        places = [numbers.setdefault(text, len(numbers)) for texts in by_row for text in texts]
        columns, cut = self.tokens(list(numbers) or [""], None, self._prompt(role))
        return pa.table({**columns, "cut": cut}).take(np.array(places, np.int64))

    def _vectors_of(self, engine: Engine, batch: Batch, role: str) -> torch.Tensor:
        """In passes of similar length where there are negatives, as such batches mix all lengths."""
        inputs, prompt = batch[role], self._prompt(role)
        if not self.usual_negatives(self.spec) and "negative" not in batch:
            return self.answer(engine, inputs, prompt)
        mask, device = inputs["attention_mask"].cpu().numpy(), inputs["input_ids"].device
        # Up to the last token, as a user's collate_fn may pad on the left.
        lengths = mask.cumsum(1).argmax(1) + 1
        passes, found = list(similar_lengths(lengths, device)), []
        for rows in passes:
            places, width = upload(rows, device), int(lengths[rows[0]])
            found.append(
                self.answer(engine, {name: each[places, :width] for name, each in inputs.items()}, prompt)
            )
        return torch.cat(found)[upload(np.argsort(np.concatenate(passes)), device)]

    @cached_property
    def _token_types(self) -> list[int] | None:
        """Those of a short text, if the tokenizer gives any. Examples hold them only if some are not 0."""
        types = self.sample()[0].get("token_type_ids")
        return None if types is None else types[0].as_py()

    @staticmethod
    def _token_columns(role: str, *, with_types: bool) -> dict[str, str]:
        """From the model's inputs to the examples' columns."""
        return {"input_ids": role, **({"token_type_ids": f"{role}_types"} if with_types else {})}


def _padded(digests: list[list[int]]) -> torch.Tensor:
    width = max(map(len, digests))
    return torch.tensor([row + [NO_TEXT] * (width - len(row)) for row in digests])


def _scored_tally(pairs: torch.Tensor, scores: torch.Tensor) -> Tally:
    alike = functional.cosine_similarity(pairs[:, 0], pairs[:, 1]).double()
    return {"scored": torch.stack([alike, scores], 1).tolist(), **finite_tally(pairs)}


TASK = Embedding
