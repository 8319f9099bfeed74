"""A model's files as transformers reads them."""

from __future__ import annotations

import copy
import json
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file

from sparkloom_protos.errors import PlanError, suggest
from sparkloom_protos.v1.training_pb2 import ModelOptions
from sparkloom_server.models.lora import load_adapter
from sparkloom_server.models.low_rank import add_adapter
from sparkloom_server.models.paging import Paging
from sparkloom_server.models.precision import Loading
from sparkloom_server.models.sharing import Sharing, around_same_parameters
from sparkloom_server.models.weights import stored_type

# Where a model trained with LoRA keeps its adapter, beside the unchanged base weights.
ADAPTER_FOLDER = "adapter"
ADAPTER_WEIGHTS = f"{ADAPTER_FOLDER}/adapter_model.safetensors"
_ADAPTER_CONFIG = f"{ADAPTER_FOLDER}/adapter_config.json"
# Beside an adapter on a 16-bit base: the precision in which merging keeps what it has learned.
MERGING_FILE = "merging.json"
# The config of the model that a separately named tokenizer came with, which may be all that names its class.
TOKENIZERS_MODEL_CONFIG = "tokenizer_origin/config.json"
_OF_ADAPTER = (f"{ADAPTER_FOLDER}/", MERGING_FILE)


class ModelFolder:
    """Reads small files one by one, and asks for the whole folder only when a loader needs it."""

    def __init__(
        self,
        names: list[str],
        read: Callable[[str], bytes],
        fetch: Callable[[], Path],
        options: ModelOptions | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.names = names
        self.read = read
        self._fetch = fetch
        self.options = options or ModelOptions()
        self.trust_remote_code = trust_remote_code
        self.loading = Loading()
        # Set for a model that may have its weights in common with others.
        self.sharing: Sharing | None = None
        # Parameters that the last load_model had to make anew.
        self.new_parameters: set[str] = set()

    @classmethod
    def on_disk(
        cls, path: Path, options: ModelOptions | None = None, trust_remote_code: bool = False
    ) -> ModelFolder:
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        return cls(names, lambda name: (path / name).read_bytes(), lambda: path, options, trust_remote_code)

    def with_loading(self, loading: Loading) -> ModelFolder:
        other = copy.copy(self)
        other.loading, other.new_parameters = loading, set()
        return other

    @property
    def path(self) -> Path:
        return self._fetch()

    @property
    def has_adapter(self) -> bool:
        return _ADAPTER_CONFIG in self.names

    def read_json(self, name: str) -> Any:
        """The file's content, or None if there is no such file."""
        if name not in self.names:
            return None
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise PlanError(f"The model's {name} is not valid JSON: {error}") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return {**(self.read_json("config.json") or {}), **self._overrides}

    @cached_property
    def stored_type(self) -> torch.dtype:
        # An adapter's config tells the type of the model that it was published as.
        if self.options.from_scratch or (self.has_adapter and self.named_type == torch.float32):
            return torch.float32
        return self._type_in_files

    @property
    def named_type(self) -> torch.dtype | None:
        return getattr(torch, str(self.config.get("dtype") or self.config.get("torch_dtype")), None)

    @property
    def merging_precision(self) -> str:
        """The narrowest that is known to keep what an adapter has learned."""
        return (self.read_json(MERGING_FILE) or {}).get("precision", "fp32")

    @cached_property
    def _type_in_files(self) -> torch.dtype:
        with _explained_damage():
            return stored_type(self.path)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Older models keep these settings in config.json."""
        return self.read_json("generation_config.json") or self.config

    @cached_property
    def _overrides(self) -> dict[str, Any]:
        return json.loads(self.options.config_overrides or "{}")

    @cached_property
    def tokenizer(self) -> Any:
        load = partial(self.load_tokenizer, {})
        if not (self.sharing and self.has_adapter):
            return load()
        # The rest of the config, such as its labels, is nothing to a tokenizer.
        key = ("tokenizer", *map(self.config.get, ("model_type", "tokenizer_class")))
        return self.sharing.part(key, (*_OF_ADAPTER, "config.json"), load)

    def load_tokenizer(self, defaults: Mapping[str, Any]) -> Any:
        """A new one, which the caller may change. With a pad token even if the model came without one."""
        options = {
            **defaults,
            **json.loads(self.options.tokenizer_options or "{}"),
            "trust_remote_code": self.trust_remote_code,
        }
        if TOKENIZERS_MODEL_CONFIG in self.names:
            origin = self.path / TOKENIZERS_MODEL_CONFIG
            options["config"] = transformers.AutoConfig.from_pretrained(origin, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.path, **options)
        # Without its files, transformers quietly makes a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise PlanError("The model has no tokenizer files. Add them, or train with tokenizer=.")
        if "chat_template" not in options and "image" not in str(tokenizer.chat_template):
            tokenizer.chat_template = self._template_for_images() or tokenizer.chat_template
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if self.sharing and self.has_adapter:
            self.sharing.share_vocabulary(tokenizer)
        return tokenizer

    def _template_for_images(self) -> str | None:
        """Before processors and tokenizers shared one file, a processor kept its own."""
        older = () if "chat_template.jinja" in self.names else ("chat_template.json", "processor_config.json")
        found = ((self.read_json(name) or {}).get("chat_template") for name in older)
        return next((template for template in found if "image" in str(template)), None)

    def load_config(self, imposed: Mapping[str, Any] | None = None) -> Any:
        values = {**self.config, **(imposed or {})}
        config = transformers.AutoConfig.from_pretrained(self.path, trust_remote_code=self.trust_remote_code)
        for name in self._overrides:
            if not hasattr(config, name):
                known = suggest(name, config.to_dict())
                raise PlanError(f"config_overrides names {name!r}, which this model's config lacks. {known}")
        if not self._overrides and not imposed:
            return config
        # Built again rather than updated, since a config derives some values from others.
        for name, stored_as in config.attribute_map.items():
            if name in values:
                values[stored_as] = values.pop(name)
        if "id2label" in (imposed or {}):
            values.pop("num_labels", None)
        try:
            return type(config).from_dict(values)
        except (StrictDataclassError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise PlanError(f"The config is not valid with the task and config_overrides: {reason}") from None

    def load_model(self, auto_class: str, imposed: Mapping[str, Any], *, for_training: bool) -> Any:
        found = torch.float32 if self.options.from_scratch else self._type_in_files
        if self.loading.dtype == found and not self.loading.paged:
            return self._load_model(auto_class, imposed, for_training)
        # Other threads would not page out what they have converted.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        with Paging(spill=self.loading.paged):
            return self._load_model(auto_class, imposed, for_training)

    def _load_model(self, auto_class: str, imposed: Mapping[str, Any], for_training: bool) -> Any:
        if self.has_adapter:
            if self.sharing and (model := self._beside_shared_base(self.sharing, auto_class, imposed)):
                return model
            merge = self.loading.merges or self.loading.dtype == torch.float32
            return load_adapter(self._base(auto_class, imposed), self.path / ADAPTER_FOLDER, merge=merge)
        model = self._base(auto_class, imposed, self.sharing)
        if self.new_parameters and not for_training:
            raise PlanError(
                f"The model has no trained weights for {min(self.new_parameters)}, so its output for this "
                "task would be random. Train it first, or name the task that it was made for."
            )
        return model

    def _beside_shared_base(self, sharing: Sharing, auto_class: str, imposed: Mapping[str, Any]) -> Any:
        """None for an adapter that only peft can load."""
        load = partial(self._base, auto_class, imposed, sharing)
        model = around_same_parameters(sharing.part((auto_class, repr(imposed)), _OF_ADAPTER, load))
        with _explained_damage():
            tensors = load_file(self.path / ADAPTER_WEIGHTS)
        sharing.is_light = add_adapter(model, self.read_json(_ADAPTER_CONFIG), tensors)
        if not sharing.is_light:
            sharing.let_go()
        return model if sharing.is_light else None

    def _base(self, auto_class: str, imposed: Mapping[str, Any], sharing: Sharing | None = None) -> Any:
        """Without any adapter."""
        loader = getattr(transformers, auto_class)
        config = self.load_config(imposed)
        common = {"dtype": self.loading.dtype, "trust_remote_code": self.trust_remote_code}
        try:
            if self.options.from_scratch:
                return loader.from_config(config, **common)
            with _explained_damage():
                model, report = loader.from_pretrained(
                    self.path,
                    config=config,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    weights_only=True,
                    **common,
                )
        except ValueError as error:
            raise PlanError(f"{auto_class} cannot load this model: {str(error).splitlines()[0]}") from None
        self.new_parameters = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        _zero_new_biases_of_heads(model, self.new_parameters)
        if self._overrides and self.new_parameters:
            self._require_pretrained_shapes(loader, model, imposed)
        if sharing:
            sharing.share_parameters(model, self.new_parameters)
        return model

    def _require_pretrained_shapes(self, loader: Any, model: Any, imposed: Mapping[str, Any]) -> None:
        """transformers would give random values to the weights that config_overrides resize or add."""
        labels = {name: value for name, value in self._overrides.items() if "label" in name}
        plain = ModelFolder(self.names, self.read, self._fetch, trust_remote_code=self.trust_remote_code)
        config = plain.load_config({**labels, **imposed})
        with torch.device("meta"):
            usual = loader.from_config(config, trust_remote_code=self.trust_remote_code).state_dict()
        for name, weight in model.state_dict().items():
            if name in self.new_parameters and (name not in usual or usual[name].shape != weight.shape):
                raise PlanError(
                    f"config_overrides adds or resizes {name}, so the pretrained weights no longer fit. "
                    "Leave that override out, or pass from_scratch=True to start from random weights."
                )


def _zero_new_biases_of_heads(model: torch.nn.Module, new: set[str]) -> None:
    """transformers initializes layers, but can leave a bias that stands beside them as unset memory."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, own_name = name.rpartition(".")
        if name in new and own_name == "bias" and list(model.get_submodule(owner).children()):
            torch.nn.init.zeros_(parameter)


@contextmanager
def _explained_damage() -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise PlanError(
            "The model's pytorch_model.bin is damaged, or holds more than tensors and could run code. "
            "If you trust it, load it yourself and save it as safetensors."
        ) from None
    except SafetensorError as error:
        raise PlanError(f"The model's weights cannot be read ({error}). Save them again.") from None
