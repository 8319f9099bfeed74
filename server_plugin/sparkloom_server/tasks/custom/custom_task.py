"""Any torch module that the user's code makes, with a loss, on columns of numbers."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch.nn import functional

from sparkloom_protos.errors import DataError, PlanError, UserCodeError
from sparkloom_protos.v1 import user_code_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.tallies import Metrics, Tally
from sparkloom_server.models.batch_norm import tolerate_one_row
from sparkloom_server.models.batching import Batch, to_device
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.head_start import HeadStart, moved_rows
from sparkloom_server.tasks.base import Encoded, Predictor, TrainableTask
from sparkloom_server.tasks.custom.feature_columns import complete_rows, natural_dtype, to_tensor
from sparkloom_server.tasks.custom.output_schema import parse_schema, to_arrow
from sparkloom_server.tasks.custom.user_code import call, describe, mean_loss
from sparkloom_server.tasks.heads.judging import head_judge
from sparkloom_server.tasks.heads.kinds import Regression, SingleLabel
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS, LabelReader, unknown_labels
from sparkloom_server.tasks.labels import Labels, is_class_type

_WEIGHTS = "model.safetensors"
_ROWS_PER_BATCH = 256
_CROSS_ENTROPY = "cross_entropy"
_ELEMENTWISE_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
}


class CustomTask(TrainableTask[user_code_pb2.CustomTask]):
    packages = ("torch", "safetensors")
    has_base_model = False

    def input_columns(self) -> dict[str, str]:
        arguments = self.spec.features
        unnamed_among_several = len(arguments) > 1 and not all(argument.name for argument in arguments)
        shapeless = any(not one.columns or (len(one.columns) > 1 and not one.joined) for one in arguments)
        if not self.spec.HasField("model_fn") or not arguments or unnamed_among_several or shapeless:
            raise PlanError("CustomTask needs model_fn, and features: a column, a list of them, or a dict.")
        columns = [column for argument in arguments for column in argument.columns]
        if len(columns) == 1:
            return {"features": columns[0]}
        return {f"features_{position}": column for position, column in enumerate(columns)}

    def training_columns(self) -> dict[str, str]:
        return {**self.input_columns(), **({"label": self.spec.label} if self.spec.label else {})}

    def settle(self, schema: pa.Schema) -> list[str]:
        if self.spec.WhichOneof("loss") is None:
            raise PlanError('CustomTask needs a loss, such as loss="cross_entropy", "mse" or a function.')
        for name in ("lora", "tokenizer", "tokenizer_options", "config_overrides"):
            if self.folder.options.HasField(name):
                raise PlanError(f"{name} is for transformers models. Make such changes in model_fn.")
        for argument, roles in self._arguments:
            dtypes = [natural_dtype(schema.field(role).type, column) for role, column in roles.items()]
            argument.dtype = argument.dtype or ("float32" if argument.joined else dtypes[0])
        if self._classifies:
            kind = schema.field("label").type if self.spec.label else pa.null()
            if not (is_class_type(kind) or pa.types.is_floating(kind)):
                raise DataError(f"cross_entropy needs a label column with one class a row, not {kind}.")
        elif self.spec.label:
            natural_dtype(schema.field("label").type, self.spec.label)
        elif self.spec.loss_name and len(self.spec.features) > 1:
            raise PlanError("Without labels the target is the input, so several inputs need your own loss.")
        # A faulty schema is refused now, not when the trained model is first used.
        parse_schema(self.spec.output_schema or "float")
        return []

    def settle_pretrained(self) -> None:
        if _WEIGHTS not in self.folder.names:
            raise PlanError(f"A CustomTask's folder needs the module's state dict in {_WEIGHTS}.")
        if self._classifies and "id2label" not in self.folder.config:
            raise PlanError('cross_entropy needs the classes: put "id2label" in a config.json, or drop loss.')
        if self._classifies:
            self.labels = Labels.from_config(self.folder.config)

    def class_role(self) -> str | None:
        return "label" if self._classifies else None

    @property
    def objective(self) -> str:  # type: ignore[override]
        return self.head.objective if self.head else "task_loss"

    @property
    def scorer(self) -> Metrics:  # type: ignore[override]
        return SingleLabel.scorer if self._classifies else Metrics()

    def loss_terms(self) -> object:
        return super().loss_terms(), self.spec.loss_name, self.spec.loss_code

    def predictor(self, options: InferenceOptions) -> Predictor:
        declared = self.spec.output_schema or self.spec.HasField("output_fn")
        head = None if declared else self.head
        kind = head.output_type(options) if head else parse_schema(self.spec.output_schema or "array<float>")

        def decode(output: Any, rows: int) -> pa.Array:
            if head:
                return head.decode(self._class_logits(output, rows).float().cpu(), options)
            return to_arrow(
                self._output_fn(output) if self.spec.HasField("output_fn") else output, kind, rows
            )

        def run(engine: Engine, rows: pa.Table) -> pa.Array:
            complete = _complete(rows)
            usable, size = rows.filter(complete), options.batch_size or _ROWS_PER_BATCH
            answers = [pa.array([], kind)]
            for batch in (usable.slice(start, size) for start in range(0, len(usable), size)):
                features = to_device(self._features(batch), engine.device)
                answers.append(decode(_forward(engine, features), len(batch)))
            return pa.concat_arrays(answers).take(pa.array(complete.cumsum() - 1, mask=~complete))

        roles = tuple(self.input_columns())
        return Predictor(roles, kind, run, head.options if head else frozenset({"batch_size"}), len(roles))

    @property
    def judges_labels(self) -> bool:  # type: ignore[override]
        return bool(self.spec.label) and self.spec.loss_name in (_CROSS_ENTROPY, "mse", "l1")

    def judge(self, label: pa.Field, batch_size: int) -> Predictor:
        """By the module's own output, which the loss was on, whatever `output_fn` makes of it."""
        plain = CustomTask(copy.deepcopy(self.spec), self.folder, self.labels)
        plain.spec.ClearField("output_fn")
        plain.spec.output_schema = "" if self.head else "double"
        return head_judge(plain, self.head or Regression(), label, batch_size)

    @property
    def stored_type(self) -> torch.dtype:
        return torch.float32

    def load_model(self, *, for_training: bool) -> torch.nn.Module:
        model = self.open_code("model_fn", self.spec.model_fn)()
        if not isinstance(model, torch.nn.Module):
            raise UserCodeError(f"model_fn must return a torch.nn.Module, not {describe(model)}.")
        if not list(model.parameters()) or any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise UserCodeError(
                "model_fn's module has no weights yet. If it is lazy, call it once in model_fn."
            )
        model = model.to("cpu", self.folder.loading.dtype)
        if _WEIGHTS in self.folder.names and not self.folder.options.from_scratch:
            try:
                self._load_state(model, self.head_start if for_training else HeadStart())
            except RuntimeError as error:
                raise PlanError(f"The stored weights do not fit model_fn's module. {error}") from None
        tolerate_one_row(model)
        return model.eval()

    def _load_state(self, model: torch.nn.Module, start: HeadStart) -> None:
        """Where model_fn has made room for other classes, each kept one gets its stored row."""

        def move_rows(module: Any, stored: dict[str, torch.Tensor], *_: Any) -> None:
            for name, new in model.state_dict().items():
                sizes = (*stored[name].shape[:1], *new.shape[:1]) if name in stored else ()
                if start.rows and sizes == (start.old_classes, len(start.rows)) and sizes[0] != sizes[1]:
                    stored[name] = moved_rows(stored[name], start)

        with model.register_load_state_dict_pre_hook(move_rows):
            safetensors.torch.load_model(model, self.folder.path / _WEIGHTS)

    def save_model(self, model: torch.nn.Module, target: Path) -> None:
        """The state dict, with tied weights once, and a config that names any classes."""
        target.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_model(model, str(target / _WEIGHTS))
        config = {}
        if self.head:
            labels = self.head.labels
            config = {**labels.as_config(), "label_values": labels.values, "label_type": labels.type_name}
        (target / "config.json").write_text(json.dumps(config, indent=2))

    def encode(self, rows: pa.Table) -> Encoded:
        examples = rows.filter(_complete(rows))
        counts = {"skipped_rows": len(rows) - len(examples)}
        if not self.head:
            return Encoded(examples, counts)
        reader = LabelReader(self.head.labels, rows.schema.field("label"))
        ids = reader.ids(examples["label"])
        return reader.encoded(examples.drop_columns("label").append_column("label", ids), counts)

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        features = self._features(examples)
        if self.spec.label:
            labels = to_tensor(examples["label"], "", self.spec.label)
            return {"features": features, "labels": labels, **unknown_labels(examples)}
        # Made again, since a module may change its input in place.
        return {"features": features, "labels": self._features(examples)}

    def weight(self, batch: Batch) -> float:
        features = batch["features"]
        return len(next(iter(features.values())) if isinstance(features, Mapping) else features)

    def loss(self, engine: Engine, batch: Batch) -> torch.Tensor:
        rows = int(self.weight(batch))
        output = _forward(engine, batch["features"])
        if self.spec.HasField("loss_code"):
            return rows * mean_loss("loss", self._users_loss(output, batch["labels"]))
        labels = batch["labels"]
        target = next(iter(labels.values())) if isinstance(labels, Mapping) else labels
        if (
            not isinstance(output, torch.Tensor)
            or output.shape[:1] != (rows,)
            or output.numel() != target.numel()
        ):
            raise UserCodeError(
                f"{self.spec.loss_name} needs an output as large as the target, {list(target.shape)}, but "
                f"the module gave {describe(output)}. Change the module, or pass your own loss."
            )
        # Reshaped, since [rows, 1] against [rows] would broadcast to a square.
        return rows * _ELEMENTWISE_LOSSES[self.spec.loss_name](
            output.float(), target.reshape(output.shape).float()
        )

    def head_logits(self, engine: Engine, batch: Batch) -> torch.Tensor:
        return self._class_logits(_forward(engine, batch["features"]), int(self.weight(batch)))

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        if self.head:
            return self.head.tally(
                self.head_logits(engine, batch), batch["labels"], batch.get(UNKNOWN_LABELS, ())
            )
        return {"rows": int(self.weight(batch)), "loss": self.loss(engine, batch).item()}

    @property
    def _classifies(self) -> bool:
        return self.spec.loss_name == _CROSS_ENTROPY

    @property
    def head(self) -> SingleLabel | None:
        return SingleLabel(self.labels) if self._classifies and self.labels else None

    @cached_property
    def _users_loss(self) -> Callable[..., Any]:
        return self.open_code("loss", self.spec.loss_code)

    @cached_property
    def _output_fn(self) -> Callable[..., Any]:
        return self.open_code("output_fn", self.spec.output_fn)

    @cached_property
    def _arguments(self) -> list[tuple[user_code_pb2.ModuleArgument, dict[str, str]]]:
        """Each argument of the module, with the roles and names of its columns."""
        roles = iter(self.input_columns())
        return [(one, {next(roles): column for column in one.columns}) for one in self.spec.features]

    def _features(self, rows: pa.Table) -> torch.Tensor | dict[str, torch.Tensor]:
        by_name = {}
        for argument, roles in self._arguments:
            dtype = "float32" if argument.joined else argument.dtype
            parts = [to_tensor(rows[role], dtype, column) for role, column in roles.items()]
            flat = [part.reshape(len(rows), -1) for part in parts] if argument.joined else None
            by_name[argument.name] = torch.cat(flat, dim=1) if flat else parts[0]
        return by_name.get("", by_name)

    def _class_logits(self, output: Any, rows: int) -> torch.Tensor:
        values: list[Any] = self.labels.values if self.labels else []
        if isinstance(output, torch.Tensor) and output.ndim == 2 and len(output) == rows:
            if output.shape[1] == len(values):
                return output
            # The labels number the outputs, and the data lacks some of them.
            if all(value in range(output.shape[1]) for value in values):
                return output[:, [int(value) for value in values]]
        raise UserCodeError(
            f"The labels have {len(values)} classes, so cross_entropy needs logits of shape "
            f"[{rows}, {len(values)}], but the module gave {describe(output)}."
        )


def _forward(engine: Engine, features: Any) -> Any:
    if isinstance(features, Mapping):
        return call("The module", engine, **features)
    return call("The module", engine, features)


def _complete(rows: pa.Table) -> np.ndarray:
    return np.logical_and.reduce([complete_rows(column) for column in rows.columns])


TASK = CustomTask
