"""Which files of a folder make up a model, for uploads and for the hub alike."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from sparkloom_protos.errors import PlanError

# sentence-transformers keeps its pooling and dense layers in numbered folders.
_FOLDER = r"((\d+_\w+|additional_chat_templates)/)?"
_NAME = r"\w[\w.-]{0,200}"
_SETTINGS = re.compile(rf"{_FOLDER}{_NAME}\.(json|txt|model|jinja|tiktoken|spm|codes)")
_SAFETENSORS = re.compile(rf"{_FOLDER}model(-\d+-of-\d+)?\.safetensors")
_PICKLED = re.compile(rf"{_FOLDER}pytorch_model(-\d+-of-\d+)?\.bin")
_CODE = re.compile(r"\w+\.py")
_ADAPTER_CONFIG = "adapter_config.json"
# In a cascade's student: the classifier on the embedding model's vectors.
PROBE_FILE = "probe.safetensors"


def select_model_files(
    names: Iterable[str], read: Callable[[str], bytes], *, weights: bool = True, code: bool = False
) -> list[str]:
    """Leaves out other frameworks' weights, optimizer states, and any name that could leave a folder."""
    names = sorted(names)
    if weights and _ADAPTER_CONFIG in names:
        base = _json(_ADAPTER_CONFIG, read).get("base_model_name_or_path") or "an unnamed model"
        raise PlanError(
            f"This is a PEFT adapter for {base}, not a whole model. Merge it into its base with peft's "
            "merge_and_unload(), and use the folder that save_pretrained writes."
        )
    settings = [name for name in names if _SETTINGS.fullmatch(name) or (code and _CODE.fullmatch(name))]
    if not weights:
        return [name for name in settings if name != _ADAPTER_CONFIG]
    safetensors = _weights(names, _SAFETENSORS, "model.safetensors", read)
    covered = {name.rpartition("/")[0] for name in safetensors}
    uncovered = [name for name in names if name.rpartition("/")[0] not in covered]
    found = safetensors + _weights(uncovered, _PICKLED, "pytorch_model.bin", read)
    if not found:
        raise PlanError(
            "The model has no model.safetensors or pytorch_model.bin. Save it with save_pretrained."
        )
    return settings + found + [PROBE_FILE] * (PROBE_FILE in names)


def _weights(names: list[str], usual: re.Pattern[str], whole: str, read: Callable[[str], bytes]) -> list[str]:
    """As in transformers, a whole file comes first, and then the shards that an index names."""
    found, index = [name for name in names if usual.fullmatch(name)], f"{whole}.index.json"
    if whole in names or index not in names:
        return found
    weight_map = _json(index, read).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    for shard in shards:
        if shard not in names or not re.fullmatch(_NAME, shard):
            raise PlanError(f"The model's {index} names the file {shard!r}, which is not in its folder.")
    return shards + [name for name in found if "/" in name]


def _json(name: str, read: Callable[[str], bytes]) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(read(name)), dict):
            return content
    raise PlanError(f"The model's {name} is not a valid JSON object.")
