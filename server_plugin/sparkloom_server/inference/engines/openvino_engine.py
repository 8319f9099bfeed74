"""Running a text encoder with OpenVINO, once it has had enough work to repay converting it."""

from __future__ import annotations

import copy
import importlib.util
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from sparkloom_server.executor.device import has_instructions_for
from sparkloom_server.inference.engines import int8_graph
from sparkloom_server.inference.engines.int8 import is_quantized
from sparkloom_server.inference.engines.own_attention import is_stock
from sparkloom_server.inference.engines.torch_engine import TorchEngine, are_tokens
from sparkloom_server.models.batching import Batch

log = logging.getLogger(__name__)

# A trace records one path through the code. These models take the same path for every batch.
MODEL_TYPES = ("albert", "bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")
# Of the largest output, by the type that OpenVINO computes in. In int8, a last bit that differs in one layer
# can round the other way in the next, so two correct engines differ by as much as int8 itself errs.
_TOLERANCES = {"f32": 1e-3, "bf16": 0.1, "int8": 0.3}

# From an engine and a batch to a tensor, or to one of transformers' outputs.
_Method = Callable[[TorchEngine, Batch], Any]


def _whole_output(engine: TorchEngine, inputs: Batch) -> Any:
    return TorchEngine.__call__(engine, **inputs)


class OpenVinoEngine(TorchEngine):
    """For a CPU. torch does whatever OpenVINO cannot, and gives the outputs that a conversion must match."""

    def __init__(self, module: Any) -> None:
        super().__init__(module, frozen=True)
        self._seconds_to_wait = float(os.environ.get("SPARKLOOM_OPENVINO_AFTER_SECONDS", "10"))
        if is_quantized(module) and self._seconds_to_wait < math.inf:
            # The two engines round differently, so a row would depend on the work before it. With AVX2
            # alone, OpenVINO's products of integers are no faster than fp32, and torch's take half as long.
            self._seconds_to_wait = 0 if torch.backends.cpu.get_cpu_capability() == "AVX512" else math.inf
        # None where the conversion has failed.
        self._graphs: dict[tuple[_Method, frozenset[str], int], _Graph | None] = {}

    def __call__(self, /, *arguments: Any, **inputs: Any) -> Any:
        if arguments or not are_tokens(inputs):
            return super().__call__(*arguments, **inputs)
        return self._run(_whole_output, inputs)

    def sequence_logits(self, inputs: Batch) -> torch.Tensor:
        return self._run(TorchEngine.sequence_logits, inputs)

    def _run(self, method: _Method, inputs: Batch) -> Any:
        key = (method, frozenset(inputs), torch.get_num_threads())
        try:
            if self._seconds_to_wait <= 0 and key not in self._graphs:
                self._graphs[key] = _Graph(self.module, self._type, method, inputs)
                log.warning("OpenVINO now runs this %s.", type(self.module).__name__)
            if graph := self._graphs.get(key):
                return graph(inputs)
        except Exception as error:  # OpenVINO's errors have no common base.
            self._graphs[key], reason = None, " ".join(str(error).split())[:200]
            log.warning("torch goes on running this %s: %s", type(self.module).__name__, reason)
        began = time.perf_counter()
        output = method(self, inputs)
        self._seconds_to_wait -= time.perf_counter() - began
        return output


def import_openvino() -> Any:
    if importlib.util.find_spec("openvino") is None:
        raise ValueError("sparkloom[openvino] is not installed.")
    # Without this package, OpenVINO sends no usage statistics.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


class _Graph:
    def __init__(self, module: Any, dtype: torch.dtype, method: _Method, inputs: Batch) -> None:
        if not is_stock(module, MODEL_TYPES) or getattr(module.config, "is_decoder", False):
            raise ValueError(f"OpenVINO is used only for these encoders: {', '.join(MODEL_TYPES)}.")
        openvino, self._names = import_openvino(), list(inputs)
        in_bf16 = dtype == torch.bfloat16 and has_instructions_for(module.device, dtype)
        if in_int8 := is_quantized(module):
            # Which engine runs it must not depend on the rows that came first.
            inputs = _padded_example(self._names, [9, 12, 4])
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            int8_graph.traceable(module),
        ):
            precision = "int8" if in_int8 else "bf16" if in_bf16 else "f32"
            wide = module if dtype == torch.float32 else copy.deepcopy(module).float()
            traced = _Traced(wide, method, self._names).eval()
            example = _padded_example(self._names, [5, 3, 2])
            self._example_output = method(traced.engine, example)
            model = openvino.convert_model(traced, example_input=tuple(example.values()))
            if in_int8:
                int8_graph.sum_keys_in_order(model, module.config)
            settings = {
                "INFERENCE_NUM_THREADS": torch.get_num_threads(),
                "INFERENCE_PRECISION_HINT": "f32" if in_int8 else precision,
                # Each process would otherwise take the same cores.
                "ENABLE_CPU_PINNING": False,
            }
            self._request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
            for rows in (slice(1), slice(-2, None)):
                batch = {name: inputs[name][rows].clone() for name in self._names}
                for found, expected in zip(self._tensors(batch), traced(*batch.values()), strict=True):
                    limit = _TOLERANCES[precision] * expected.abs().max()
                    if found.shape != expected.shape or not (found - expected).abs().max() <= limit:
                        raise ValueError("OpenVINO gives other outputs than torch does.")

    def __call__(self, inputs: Batch) -> Any:
        tensors, example = self._tensors(inputs), self._example_output
        if isinstance(example, torch.Tensor):
            return tensors[0]
        return type(example)(**dict(zip(example, tensors, strict=True)))

    def _tensors(self, inputs: Batch) -> list[torch.Tensor]:
        outputs = self._request.infer([inputs[name].numpy() for name in self._names])
        return [torch.from_numpy(each) for each in outputs.to_tuple()]


class _Traced(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, method: _Method, names: list[str]) -> None:
        super().__init__()
        self.module = module
        self.engine = TorchEngine(module)
        self._method, self._names = method, names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self._method(self.engine, dict(zip(self._names, tensors, strict=True)))
        return (output,) if isinstance(output, torch.Tensor) else output.to_tuple()


def _padded_example(names: list[str], lengths: list[int]) -> Batch:
    """With padding, since transformers leaves out a mask that hides nothing."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    values = {"input_ids": 3 * mask, "attention_mask": mask, "token_type_ids": torch.zeros_like(mask)}
    return {name: values[name] for name in names}
