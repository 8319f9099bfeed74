"""The library's model around an engine: from texts to tokens, and from tokens to vectors or scores."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers

from sparkloom_protos.errors import PlanError
from sparkloom_server.models.batching import Batch, id_lists
from sparkloom_server.tasks.text.sentence_models.library import changed
from sparkloom_server.tasks.text.sentence_models.vetting import CLASSES, NEXT_TOKEN
from sparkloom_server.tasks.text.shortening import shortened, shortened_pairs

# Columns of tokens, and whether each row was cut.
Tokens = tuple[dict[str, pa.Array], list[bool]]

# Batches are padded later, by length.
_UNPADDED = {
    "text": {"padding": False, "return_attention_mask": False},
    "common": {"padding": False, "return_tensors": None},
}
# The library reads a whole text into a static embedding, but a tokenizer needs memory for each character.
_MOST_STATIC_TOKENS, _CHARACTERS_AT_ONCE = 1 << 16, 1 << 20


class TransformerPipeline:
    """The engine runs the transformer. The modules after it stay here, in fp32, and are not trained."""

    def __init__(self, model: Any, output: str, *, chat: bool) -> None:
        self.model = model
        self._first = first = model[0]
        self.tokenizer = first.tokenizer
        self._device = torch.device("cpu")
        calls = first.modality_config
        if not calls.keys() & {"text", "message"}:
            raise PlanError("The model's modality_config says that it does not read text.")
        self.uses_chat = chat and "message" in calls
        self._modality = "message" if self.uses_chat else "text"
        self.call = calls.get(self._modality) or calls["message"]
        self._keep_text_as_text({"text": calls.get("text", self.call), self._modality: self.call})
        self._gather_limits()
        self._require_fit(output)
        if first.do_lower_case:
            # The library leaves this setting out when it saves, and some tokenizers then lose it.
            first.config_keys = [*first.config_keys, "do_lower_case"]

    def _keep_text_as_text(self, calls: dict[str, Any]) -> None:
        """The library takes a text that looks like the address or the path of a picture for that picture."""
        formatter, self._first.modality_config = self._first.input_formatter, calls
        formatter.supported_modalities = list(calls)
        formatter.pair_to_messages = lambda pair: [
            *formatter.to_message({"text": pair[0]}, "query"),
            *formatter.to_message({"text": pair[1]}, "document"),
        ]

    def _gather_limits(self) -> None:
        """Moves a limit in processing_kwargs to the tokenizer, where a task's max_length can replace it."""
        settings = self._first.processing_kwargs
        for group in ("common", "text", "chat_template") if self.uses_chat else ("text", "common"):
            for name in ("padding", "padding_side"):
                settings.get(group, {}).pop(name, None)
            if limit := settings.get(group, {}).pop("max_length", None):
                self._first.max_seq_length = limit

    def _require_fit(self, output: str) -> None:
        """Each module must take what those before it give, which the library does not check."""
        first = self._first
        if first.transformer_task == NEXT_TOKEN:
            return
        is_by_token = first.module_output_name == "token_embeddings"
        size = (
            first.config.num_labels if first.transformer_task == CLASSES else first.get_embedding_dimension()
        )
        states = torch.ones((1, 2, size) if is_by_token else (1, size))
        mask = torch.ones(1, 2, dtype=torch.long)
        features = {"input_ids": mask, "attention_mask": mask, first.module_output_name: states}
        for module in list(self.model)[1:]:
            try:
                features = module(features)
            except (KeyError, RuntimeError) as error:
                name = type(module).__name__
                raise PlanError(f"The model's {name} module does not fit those before it: {error}") from None
        if output not in features:
            raise PlanError(f"None of the model's modules gives its {output}, as a Pooling module would.")

    def tokens(self, texts: list[str], pairs: list[str] | None, prompt: str, max_length: int) -> Tokens:
        side = self.tokenizer.truncation_side
        inputs: list[Any]
        if pairs is None:
            inputs = shortened(self.tokenizer, texts, max_length, side)
        else:
            inputs = list(zip(*shortened_pairs(self.tokenizer, texts, pairs, max_length, side), strict=True))
        prepare = partial(self._first.preprocess, inputs, prompt, _UNPADDED)
        features = prepare(max_length=max_length)
        if features.encodings:
            cut = [bool(each.overflowing) for each in features.encodings]
        else:
            cut = [len(ids) > max_length for ids in prepare(max_length=max_length + 1)["input_ids"]]
        # A model cannot read no token at all, which some tokenizers make of an empty text.
        fills = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": 0}
        columns = {
            name: id_lists([row or [fill] for row in features[name]])
            for name, fill in fills.items()
            if name in features
        }
        return columns, cut

    def __call__(self, engine: Any, inputs: Batch, prompt_length: int) -> Batch:
        """The library's features after the last module."""
        if (device := inputs["input_ids"].device) != self._device:
            with torch.inference_mode(False):
                self.model.to(device)
            self._device = device
        more = {"modality": self._modality, "prompt_length": prompt_length}
        return self.model({**inputs, **more, "run_model": partial(self._run_model, engine)})

    def prompt_length(self, prompt: str) -> int:
        """The tokens at the start of a text that pooling leaves out."""
        if not prompt or all(getattr(module, "include_prompt", True) for module in self.model):
            return 0
        return self._first.preprocess([""], prompt, _UNPADDED).get("prompt_length", 0)

    def _run_model(self, engine: Any, inputs: Batch) -> Any:
        # What is converted to ONNX is the module itself.
        task, is_module = self._first.transformer_task, isinstance(engine, torch.nn.Module)
        if task == CLASSES and not is_module:
            return {"logits": engine.sequence_logits(inputs)}
        if task != NEXT_TOKEN:
            return engine(**inputs)
        mask = inputs["attention_mask"]
        rows, places = (torch.arange(size, device=mask.device) for size in mask.shape)
        last = mask.cumsum(1).argmax(1)
        if is_module:
            return {"logits": engine(**inputs).logits[rows, last][:, None]}
        return {"logits": engine.token_logits(inputs, places == last[:, None])[:, None]}

    def save(self, target: Path, max_length: int) -> None:
        """All but the transformer's config and weights."""
        with changed(self.model, max_seq_length=max_length):
            self.model.save(str(target), create_model_card=False)

    def keep_lower_casing(self, target: Path) -> None:
        """For use of the tokenizer by itself, whose own class would ignore the saved normalizer."""
        tokenizer, file = self.tokenizer, target / "tokenizer_config.json"
        if self._first.do_lower_case and tokenizer.is_fast and not tokenizer.init_kwargs.get("do_lower_case"):
            plain = {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "model_input_names": tokenizer.model_input_names,
            }
            file.write_text(json.dumps(json.loads(file.read_bytes()) | plain, indent=2))


class StaticPipeline:
    """A static embedding has no transformer, so the engine runs the whole model, as a `StaticModule`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._own = own = model.tokenizer
        limit = own.truncation or {"max_length": _MOST_STATIC_TOKENS, "direction": "right"}
        own.no_truncation()
        self.tokenizer = transformers.TokenizersBackend(
            tokenizer_object=own, model_max_length=limit["max_length"], truncation_side=limit["direction"]
        )
        self.tokenizer.pad_token = own.id_to_token(0)

    def tokens(self, texts: list[str], pairs: list[str] | None, prompt: str, max_length: int) -> Tokens:
        side = self.tokenizer.truncation_side
        texts, rows = shortened(self.tokenizer, texts, max_length, side), list[np.ndarray]()
        groups = np.cumsum(list(map(len, texts))) // _CHARACTERS_AT_ONCE
        for group in np.unique(groups):
            features = self.model[0].preprocess(
                [texts[row] for row in np.flatnonzero(groups == group)], prompt
            )
            rows += np.split(features["input_ids"].int().numpy(), features["offsets"][1:].tolist())
        kept = slice(-max_length, None) if side == "left" else slice(max_length)
        return {"input_ids": id_lists([ids[kept] for ids in rows])}, [len(ids) > max_length for ids in rows]

    def __call__(self, engine: Any, inputs: Batch, prompt_length: int) -> Batch:
        return engine(**inputs)

    def prompt_length(self, prompt: str) -> int:
        return 0

    def save(self, target: Path, max_length: int) -> None:
        self._own.enable_truncation(max_length, direction=self.tokenizer.truncation_side)
        try:
            self.model.save(str(target), create_model_card=False)
        finally:
            self._own.no_truncation()


Pipeline = TransformerPipeline | StaticPipeline


class StaticModule(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.model[0].embedding

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Batch:
        lengths = attention_mask.sum(1)
        bags = {"input_ids": input_ids[attention_mask.bool()], "offsets": lengths.cumsum(0) - lengths}
        return {"sentence_embedding": self.model(bags)["sentence_embedding"]}
