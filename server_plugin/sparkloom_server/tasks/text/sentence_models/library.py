"""Opening a model with sentence-transformers. Every use of that library's private names is here."""

from __future__ import annotations

import builtins
import gc
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from sparkloom_protos.errors import PlanError, SparkloomError
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.tasks.text.sentence_models.vetting import EMBEDDER, FEATURES, TOKENIZER_SETTINGS, Vetted

# Its evaluators import functions from these, which would be two thirds of the time that importing it takes.
_IMPORTED_WHEN_CALLED = ("sklearn.metrics", "scipy.stats")
# The encoder-decoders whose encoder transformers can load by itself.
T5_TYPES = ("t5", "mt5", "umt5")


@contextmanager
def changed(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@cache
def library() -> Any:
    usual = builtins.__import__

    def lazily(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        ours = (globals or {}).get("__name__", "").startswith("sentence_transformers.")
        if ours and fromlist and name in _IMPORTED_WHEN_CALLED:
            return SimpleNamespace(**{function: partial(_call, name, function) for function in fromlist})
        return usual(name, globals, locals, fromlist, level)

    gc.disable()
    try:
        with changed(builtins, __import__=lazily):
            return importlib.import_module("sentence_transformers")
    finally:
        gc.enable()


def _call(module: str, function: str, /, *arguments: Any, **options: Any) -> Any:
    return getattr(importlib.import_module(module), function)(*arguments, **options)


def modules() -> Any:
    return library().sentence_transformer.modules


class _StandIn:
    """Takes the place of transformers' model, which we load, adapt, run and save as for any other task."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def forward(self, run_model: Callable[[Batch], Any], return_dict: bool, **inputs: Any) -> Any:
        return run_model(inputs)

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        pass


def open_model(folder: ModelFolder, kind: str, vetted: Vetted) -> Any:
    """A SentenceTransformer or a CrossEncoder, frozen. Call it with the feature `run_model`."""
    path, make = str(folder.path), getattr(library(), kind)
    options = {"device": "cpu", "local_files_only": True, "trust_remote_code": folder.trust_remote_code}
    # Training may follow validation, and must draw the same numbers whenever this has run.
    with torch.inference_mode(False), torch.random.fork_rng([]), explained(path), _without_weights(folder):
        if vetted.modules:
            model = make(path, **options)
        else:
            model = make(modules=_plain_modules(path, kind, vetted.transformer_task), **options)
        return model.requires_grad_(False).float().eval()


def _plain_modules(path: str, kind: str, task: str) -> list[Any]:
    """For a model that transformers saved."""
    calls, output = library().base.modules.transformer.TRANSFORMER_TASK_DEFAULTS[task]
    first = modules().Transformer(
        path,
        transformer_task=task,
        modality_config={"text": dict(calls["text"]), "message": dict(calls["text"])},
        module_output_name=output,
    )
    formatter = first.input_formatter
    if not first.tokenizer.chat_template or (kind != EMBEDDER and formatter.pair_roles_failure()):
        del first.modality_config["message"]
    return [first, modules().Pooling(first.get_embedding_dimension())] if kind == EMBEDDER else [first]


@contextmanager
def _without_weights(folder: ModelFolder) -> Iterator[None]:
    """Has the library's Transformer take the folder's config and tokenizer, which have a job's options."""
    source = library().base.modules.transformer

    def load_config(module: Any, *_: Any) -> tuple[Any, bool]:
        config = folder.load_config()
        halves = tuple(config_class for config_class, *_ in source._ENCODER_ONLY_MODELS)
        is_half = isinstance(config, halves) or config.model_type.startswith("t5gemma")
        if is_half and module.transformer_task == FEATURES and config.model_type not in T5_TYPES:
            raise PlanError(f"The encoder of a {config.model_type} model cannot be used by itself.")
        return config, False

    def load_tokenizer(_: str, **settings: Any) -> Any:
        return folder.load_tokenizer(
            {name: settings[name] for name in TOKENIZER_SETTINGS if name in settings}
        )

    # The library takes no model or tokenizer that is already loaded, and saves a subclass under its own name.
    with (
        changed(
            source.Transformer, _load_config=load_config, _load_model=lambda *given, **_: _StandIn(given[3])
        ),
        changed(source, AutoProcessor=SimpleNamespace(from_pretrained=load_tokenizer)),
    ):
        yield


@contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except (SparkloomError, MemoryError):
        raise
    except Exception as error:  # The library's errors have no common base.
        reason = " ".join(str(error).replace(path, "its folder").split())[:300]
        raise PlanError(
            f"sentence-transformers cannot use this model ({type(error).__name__}: {reason})."
        ) from None


def make_traceable(model: Any) -> None:
    """The library branches on the mask's values to leave a prompt out, which ONNX cannot follow."""
    for module in model:
        if isinstance(module, modules().Pooling):
            module._exclude_prompt_from_mask = lambda mask, length: mask * (mask.cumsum(1) > length)
