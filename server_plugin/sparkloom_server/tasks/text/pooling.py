"""From token vectors to a text's vector, as a sentence-transformers model's files describe it."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn import functional

from sparkloom_protos.errors import PlanError
from sparkloom_server.models.model_folder import ModelFolder

MODULES_FILE = "modules.json"
_TEXT_FILE = "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"
_TRAINED_PROMPT = "text"
_WEIGHTS_FILE = "model.safetensors"

# Each mode's flag in the older form of a Pooling config, in the order in which several are joined.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {"Identity": lambda x: x, "Tanh": torch.tanh, "ReLU": torch.relu, "GELU": functional.gelu}


def pool(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    rows, weights = torch.arange(len(states), device=states.device), mask[..., None].to(states.dtype)
    match mode:
        case "cls":
            return states[rows, mask.argmax(1)]
        case "lasttoken":
            return states[rows, mask.cumsum(1).argmax(1)]
        case "max":
            return states.masked_fill(weights == 0, -torch.inf).amax(1)
        case "weightedmean":
            weights = weights * weights.cumsum(1)
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Pooling:
    """Pooling, any dense layers, and normalisation. The dense layers are applied but not trained."""

    def __init__(self, folder: ModelFolder, mode: str | None, normalize: bool | None) -> None:
        self._folder = folder
        paths: dict[str, list[str]] = {"Transformer": [], "Pooling": [], "Dense": [], "Normalize": []}
        for module in folder.read_json(MODULES_FILE) or ():
            kind = module["type"].rpartition(".")[2]
            if kind not in paths:
                raise PlanError(f"This model has a {kind} module. Only {', '.join(paths)} are supported.")
            paths[kind].append(module["path"])
        self._dense = {path: self._config(path) for path in paths["Dense"]}
        for path, config in self._dense.items():
            plain = _activation(config) in _ACTIVATIONS and not config.get("use_residual")
            if not plain or f"{path}/{_WEIGHTS_FILE}" not in folder.names:
                raise PlanError(f"The model's {path} is not a plain dense layer with safetensors weights.")
        pooling = self._config(paths["Pooling"][0]) if paths["Pooling"] else {}
        modes = mode or pooling.get("pooling_mode") or [key for key in _FLAGS if pooling.get(_FLAGS[key])]
        self.modes: list[str] = [modes] if isinstance(modes, str) else modes or ["mean"]
        if unknown := set(self.modes) - set(_FLAGS):
            raise PlanError(f"The model pools by {min(unknown)!r}, which is not supported. Pass pooling=.")
        self.normalize = bool(paths["Normalize"]) if normalize is None else normalize
        self.text_settings: dict[str, Any] = folder.read_json(_TEXT_FILE) or {}
        self._prompt_settings = folder.read_json(_PROMPTS_FILE) or {}
        self.prompts: dict[str, str] = self._prompt_settings.get("prompts") or {}
        self.default_prompt = self.prompts.get(self._prompt_settings.get("default_prompt_name", "")) or ""
        self.includes_prompt: bool = pooling.get("include_prompt", True)

    def __call__(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = torch.cat([pool(mode, states.float(), mask) for mode in self.modes], -1)
        for config, stored in zip(self._dense.values(), self._dense_weights, strict=True):
            weights = {name: value.to(vectors) for name, value in stored.items()}
            vectors = functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
            vectors = _ACTIVATIONS[_activation(config)](vectors)
        return functional.normalize(vectors.float(), dim=-1) if self.normalize else vectors.float()

    def save(self, target: Path, *, hidden_size: int, max_length: int, default_prompt: str) -> None:
        """Writes the files with which sentence-transformers, old or new, gives the same vectors."""
        kinds = ["Transformer", "Pooling", *["Dense"] * len(self._dense), *["Normalize"] * self.normalize]
        paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
        ]
        flags: dict[str, Any] = {flag: mode in self.modes for mode, flag in _FLAGS.items()}
        if self.modes != [mode for mode in _FLAGS if mode in self.modes]:
            flags = {"pooling_mode": self.modes}
        settings: dict[str, Any] = {
            MODULES_FILE: modules,
            _TEXT_FILE: {**self.text_settings, "max_seq_length": max_length},
            f"{paths[1]}/config.json": {"word_embedding_dimension": hidden_size, **flags},
        }
        if not self.includes_prompt:
            settings[f"{paths[1]}/config.json"]["include_prompt"] = False
        if default_prompt != self.default_prompt:
            prompts = {**self.prompts, _TRAINED_PROMPT: default_prompt}
            settings[_PROMPTS_FILE] = {
                **self._prompt_settings,
                "prompts": prompts,
                "default_prompt_name": _TRAINED_PROMPT,
            }
        elif _PROMPTS_FILE in self._folder.names:
            settings[_PROMPTS_FILE] = self._prompt_settings
        files = {name: json.dumps(content, indent=2).encode() for name, content in settings.items()}
        for source, path in zip(self._dense, paths[2:], strict=False):
            for name in ("config.json", _WEIGHTS_FILE):
                files[f"{path}/{name}"] = self._folder.read(f"{source}/{name}")
        for name, content in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)

    @cached_property
    def _dense_weights(self) -> list[dict[str, torch.Tensor]]:
        # Not inference tensors, which training could not use if validation had come first.
        with torch.inference_mode(False):
            return [safetensors.torch.load(self._folder.read(f"{p}/{_WEIGHTS_FILE}")) for p in self._dense]

    def _config(self, path: str) -> dict[str, Any]:
        config = self._folder.read_json(f"{path}/config.json")
        if config is None:
            raise PlanError(f"The model's {MODULES_FILE} names {path}, but {path}/config.json is missing.")
        return config


def _activation(dense: dict[str, Any]) -> str:
    return dense.get("activation_function", "Tanh").rpartition(".")[2]
