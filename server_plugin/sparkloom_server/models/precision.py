"""What each value of the option `precision` means, and how a model's weights are then loaded."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto

import torch


class Precision(StrEnum):
    AUTO = auto()
    FP32 = auto()
    BF16 = auto()
    FP16 = auto()
    INT8 = auto()
    INT4 = auto()

    @classmethod
    def named(cls, name: str) -> Precision:
        """From a message, where it may be unset."""
        return cls(name or cls.AUTO)

    @classmethod
    def of_type(cls, dtype: torch.dtype) -> Precision:
        return next(each for each in cls if each.dtype == dtype)

    @classmethod
    def for_training(cls, name: str, stored_in_16_bits: bool) -> Precision:
        """Never AUTO, for which the checkpoint decides."""
        if (precision := cls.named(name)) is not cls.AUTO:
            return precision
        return cls.BF16 if stored_in_16_bits else cls.FP32

    @property
    def dtype(self) -> torch.dtype | None:
        """The type that a model predicts or is written in. None keeps the stored one."""
        return _TYPES.get(self)

    @property
    def bits(self) -> int:
        """Those of the quantized linear layers, or 0 if none are quantized."""
        return _BITS.get(self, 0)

    @property
    def mixed(self) -> bool:
        """Whether training computes, and keeps frozen matrices, in bf16. What it trains stays in fp32."""
        return self is not Precision.FP32

    def type_to_train(self, stored: torch.dtype) -> torch.dtype:
        """The type that training loads a model in, before it converts each weight."""
        return stored if self.mixed else torch.float32


_TYPES = {Precision.FP32: torch.float32, Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}
_BITS = {Precision.INT8: 8, Precision.INT4: 4}


@dataclass(frozen=True)
class Loading:
    dtype: torch.dtype = torch.float32
    # Whether the weights stay in files, as those of a model too large for this process must.
    paged: bool = False
    # Whether an adapter is merged even into 16-bit weights, which round a small change away.
    merges: bool = False
