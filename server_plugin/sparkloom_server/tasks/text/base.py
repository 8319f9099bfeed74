"""What the tasks that read text share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Span
from sparkloom_server.models.backend import Chat
from sparkloom_server.models.batching import Batch, pad, padding_mask, similar_lengths, to_device
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.positions import counts_from_pad, most_positions
from sparkloom_server.tasks.base import Graph, InferenceTask, Predictor, Spec, TrainableTask
from sparkloom_server.tasks.text.chats.messages import refuse_images
from sparkloom_server.tasks.text.forward import forward_predictor
from sparkloom_server.tasks.text.shortening import shortened, shortened_pairs, whole_ids

# For models, such as T5, that state no limit.
FALLBACK_LENGTH = 512
# What a tokenizer without a limit reports is far above this.
_LONGEST_REAL_LIMIT = 10**8
_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")


class TextInferenceTask(InferenceTask[Spec]):
    """A task with a tokenizer. Its message has a field `max_length`."""

    # Whether `logits` gives a row for each token, rather than one for the whole text.
    logits_per_token: ClassVar[bool] = False
    length_option: ClassVar[str | None] = "max_length"

    def input_columns(self) -> dict[str, str]:
        return {"text": cast(Any, self.spec).text or "text"}

    @property
    def tokenizer(self) -> Any:
        return self.folder.tokenizer

    @cached_property
    def positions(self) -> int:
        """The most tokens that the model can take."""
        return self._positions_of("encoder")

    @cached_property
    def written_positions(self) -> int:
        """The same for the decoder, which in an encoder-decoder may have a limit of its own."""
        return self._positions_of("decoder")

    def _positions_of(self, side: str) -> int:
        imposed = self.tokenizer.pad_token_id if self.folder.options.HasField("tokenizer") else None
        return most_positions(self.folder.load_config(), imposed, side) or _LONGEST_REAL_LIMIT

    @cached_property
    def default_length(self) -> int:
        limit = min(self.positions, self.tokenizer.model_max_length)
        return limit if limit < _LONGEST_REAL_LIMIT else FALLBACK_LENGTH

    @cached_property
    def max_length(self) -> int:
        return self.checked_length("max_length")

    def checked_length(self, option: str, positions: int | None = None, at_least: int = 0) -> int:
        """The option's value, or else the model's default, raised to `at_least`."""
        wanted, positions = getattr(self.spec, option), positions or self.positions
        if wanted > positions:
            raise PlanError(f"{option} is {wanted}, but the model takes at most {positions} tokens.")
        if 0 < wanted <= self.tokenizer.num_special_tokens_to_add():
            raise PlanError(f"{option} is {wanted}, which leaves no room beside the special tokens.")
        return wanted or min(max(self.default_length, at_least), positions)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        inside = np.flatnonzero(np.array(probe["special_tokens_mask"]) == 0)
        return probe["input_ids"][: inside[0]], probe["input_ids"][inside[-1] + 1 :]

    @property
    def room(self) -> int:
        """The tokens of a text that fit inside the frame."""
        return self.max_length - sum(map(len, self.frame))

    def framed(self, ids: list[int]) -> list[int]:
        return self.frame[0] + ids + self.frame[1]

    def require_readable(self, chats: Iterable[Chat]) -> None:
        for chat in chats:
            refuse_images(chat)

    def logits(self, engine: Engine, inputs: Batch) -> torch.Tensor:
        """What `forward` gives for a batch."""
        return engine(**inputs).logits if self.logits_per_token else engine.sequence_logits(inputs)

    def logits_predictor(self, options: InferenceOptions) -> Predictor:
        return forward_predictor(self, options)

    def graph_of(self, run: Callable[[Any, Batch], Any], output: str | tuple[str, ...]) -> Graph:
        """Its inputs are those that the tokenizer gives."""
        texts = [["a b c d", "e", "f g"], ["h"], ["i j", "k l m n o p q r s t u " * 8]]
        batches = [self.model_inputs(pa.table(self.tokenize_rows(each)[0])) for each in texts]
        return Graph(run, output, batches, ("batch", "tokens"))

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        return self.fit_to_tokenizer(super().load_model(for_training=for_training), for_training)

    def fit_to_tokenizer(self, model: Any, for_training: bool) -> torch.nn.Module:
        # A decoder that classifies reads the last token that is not its config's pad token.
        pools = not self.logits_per_token and not model.config.is_encoder_decoder
        pad = self.tokenizer.pad_token_id
        for config in (model.config, model.config.get_text_config()):
            own = getattr(config, "pad_token_id", None)
            if own is not None and 0 <= own < getattr(config, "vocab_size", own + 1):
                # A download must find a text's end in the batches that its tokenizer pads.
                config.pad_token_id = pad if pools and for_training and not counts_from_pad(config) else own
            elif pools and not for_training and pad in self.frame[1]:
                # It was trained to read the token that ends every text, so any other must pad.
                config.pad_token_id = int(pad == 0)
            else:
                config.pad_token_id = pad
        return model

    def tokenize_rows(
        self, texts: list[str], pairs: list[str] | None = None, truncation: str = "longest_first"
    ) -> tuple[dict[str, pa.Array], list[bool]]:
        """The columns input_ids, length and perhaps token_type_ids, and whether each row was cut short."""
        side = self.tokenizer.truncation_side
        if pairs is None:
            texts = shortened(self.tokenizer, texts, self.max_length, side)
        else:
            texts, pairs = shortened_pairs(self.tokenizer, texts, pairs, self.max_length, side)
        encoded = self.tokenizer(
            texts, pairs, truncation=truncation, max_length=self.max_length, return_attention_mask=False
        )
        columns = {name: pa.array(rows, pa.list_(pa.int32())) for name, rows in encoded.items()}
        columns["length"] = columns["input_ids"].value_lengths()
        if self.tokenizer.is_fast:
            return columns, [bool(each.overflowing) for each in encoded.encodings]
        full = np.flatnonzero(columns["length"].to_numpy() == self.max_length)
        cut = np.zeros(len(texts), bool)
        if len(full) == 0:
            return columns, cut.tolist()
        # A row that fills the limit was cut only if a longer limit gives more.
        longer = self.tokenizer(
            [texts[row] for row in full],
            pairs and [pairs[row] for row in full],
            truncation=truncation,
            max_length=self.max_length + 1,
        )
        cut[full] = [len(ids) > self.max_length for ids in longer["input_ids"]]
        return columns, cut.tolist()

    def text_reader(self) -> Self:
        return self

    def stated_length(self) -> int | None:
        """At least `max_length`, if the small files that the coordinator reads tell that much."""
        return cast(Any, self.spec).max_length or self.folder.config.get("max_position_embeddings")

    def document_prompt(self) -> str | None:
        """The default for `document_tokens`, or None if that takes no prompt."""
        return None

    def document_tokens(self, texts: list[str], prompt: str) -> tuple[dict[str, pa.Array], list[bool]]:
        """As `tokenize_rows`, with all that the task is known to put around each text."""
        return self.tokenize_rows(texts)

    def token_ids(self, texts: list[str]) -> list[list[int]]:
        """Each text whole, without special tokens."""
        return whole_ids(self.tokenizer, texts)

    def fitted_ids(self, texts: list[str]) -> tuple[list[list[int]], list[bool]]:
        """Each text within max_length and with its special tokens, and whether it was cut short."""
        side = self.tokenizer.truncation_side
        whole = self.token_ids(shortened(self.tokenizer, texts, self.room, side))
        kept = slice(-self.room, None) if side == "left" else slice(self.room)
        fitted = [self.framed(ids[kept]) or [self.tokenizer.pad_token_id] for ids in whole]
        return fitted, [len(ids) > self.room for ids in whole]

    def model_inputs(self, examples: pa.Table) -> Batch:
        """Padded on the right, where it leaves every token's position as it would be alone."""
        inputs = {
            "input_ids": pad(examples["input_ids"], self.tokenizer.pad_token_id),
            "attention_mask": padding_mask(examples["input_ids"]),
        }
        if "token_type_ids" in examples.column_names:
            inputs["token_type_ids"] = pad(examples["token_type_ids"], 0)
        return inputs

    def run_in_batches(
        self, engine: Engine, examples: pa.Table, run: Callable[[Batch], torch.Tensor], batch_size: int = 0
    ) -> torch.Tensor:
        """What `run` gives for batches of similar length, on the CPU and in the examples' order."""
        batches = list(similar_lengths(examples["length"].to_numpy(), engine.device, batch_size))
        outputs = [run(to_device(self.model_inputs(examples.take(rows)), engine.device)) for rows in batches]
        return torch.cat(outputs).float().cpu()[np.argsort(np.concatenate(batches))]


class TextTask(TextInferenceTask[Spec], TrainableTask[Spec]):
    """One that also trains, perhaps with another tokenizer than the model came with."""

    # False where `max_length` is only the size of examples, which must not limit what is built on the model.
    cuts_at_max_length: ClassVar[bool] = True

    def fit_to_tokenizer(self, model: Any, for_training: bool) -> torch.nn.Module:
        super().fit_to_tokenizer(model, for_training)
        embeddings = model.get_input_embeddings().weight.shape[0]
        replaced = self.folder.options.HasField("tokenizer") and len(self.tokenizer) != embeddings
        if for_training and (replaced or len(self.tokenizer) > embeddings):
            if self.folder.options.HasField("lora"):
                raise PlanError("This tokenizer needs resized embeddings, which LoRA does not train.")
            model.resize_token_embeddings(len(self.tokenizer), mean_resizing=not replaced)
        if for_training and self.generates_text:
            self._stop_at_end_token(model.generation_config)
        return model

    def _stop_at_end_token(self, generation: Any) -> None:
        """Generation must stop at the tokens that end the training examples."""
        if self.folder.options.HasField("tokenizer"):
            for name in _SPECIAL_IDS:
                setattr(generation, name, getattr(self.tokenizer, name))
        ends = [] if generation.eos_token_id is None else np.ravel(generation.eos_token_id).tolist()
        if missing := [token for token in dict.fromkeys(self.end_tokens()) if token not in (None, *ends)]:
            generation.eos_token_id = [*ends, *missing]

    def end_tokens(self) -> list[int]:
        return [self.tokenizer.eos_token_id]

    def show(self, rows: pa.Table) -> Iterator[list[Span]]:
        for number in range(len(rows)):
            row = rows.slice(number, 1)
            for example in self.encode(row).examples.to_pylist():
                yield self.spans(example, row.to_pylist()[0])

    def spans(self, example: dict[str, Any], row: dict[str, Any]) -> list[Span]:
        """For a task that predicts no tokens: the texts as the model reads them, and the row's label."""
        texts = {"text": example.get("input_ids")} | {role: example[role] for role in row if role in example}
        spans = [
            span
            for role, ids in texts.items()
            if role != "label"
            and isinstance(ids, list)
            and all(type(token) is int and token >= 0 for token in ids)
            for span in self.spans_of(role, ids, [False] * len(ids))
        ]
        return [*spans, Span(role="label", text=str(row["label"]), trained=True)] if "label" in row else spans

    def spans_of(self, role: str, ids: list[int], marks: Iterable[bool | str]) -> list[Span]:
        """A token's mark is False if it is only read, True if it is predicted, or else its label."""
        spans: list[Span] = []
        start = 0
        for mark, run in groupby(marks):
            size, label = len(list(run)), mark if isinstance(mark, str) else None
            # Each label stands for itself, even beside an equal one.
            for length in [size] if label is None else [1] * size:
                text = self._decoded(ids[max(0, start - 1) : start], ids[start : start + length])
                span = Span(role=role, text=text, tokens=length, trained=mark is not False, label=label)
                spans.append(span)
                start += length
        return spans

    def _decoded(self, before: list[int], ids: list[int]) -> str:
        """Only after the token before it does a token show whether a space leads it."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        head, whole = decode(before), decode(before + ids)
        return whole[len(head) :] if whole.startswith(head) else decode(ids)

    def config_for_training(self) -> dict[str, Any]:
        special = _SPECIAL_IDS if self.folder.options.HasField("tokenizer") else ()
        return {name: getattr(self.tokenizer, name) for name in special} | super().config_for_training()

    def save_processor(self, target: Path) -> None:
        """Called with truncation and padding, the saved tokenizer gives the batches that the task does."""
        tokenizer = copy.copy(self.tokenizer)
        if self.cuts_at_max_length:
            tokenizer.model_max_length = self.max_length
        tokenizer.init_kwargs = {**tokenizer.init_kwargs}
        if not self.generates_text:
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        if tokenizer.is_fast:
            # The last call's settings stay here. Saved, they would bind all who read tokenizer.json alone.
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        tokenizer.save_pretrained(target)
