from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sparkloom.options.base import Options
from sparkloom_protos.v1 import training_pb2


@dataclass(frozen=True, kw_only=True)
class LoRA(Options):
    """Trains low-rank adapters and any new head. Only they are exchanged and stored.

    Attributes:
        r: The adapters' rank. By default 8.
        lora_alpha: Adapters are scaled by lora_alpha / r. By default, twice the rank.
        lora_dropout: Dropout on an adapter's input. By default 0.
        target_modules: The layers to adapt, or "all-linear". By default, peft's choice for the architecture,
            or "all-linear" if it has none.
        modules_to_save: Layers to train in full.
        freeze_a: Trains only the B factors, so that averaging the workers' adapters is exact.
    """

    r: int = 8
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    target_modules: str | Sequence[str] = ()
    modules_to_save: str | Sequence[str] = ()
    freeze_a: bool = False

    _message_type = training_pb2.LoRA
