"""The objects in an image: a label, a score and a box for each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import ImageOps

from sparkloom_protos.errors import DataError, SetupError
from sparkloom_protos.v1 import vision_tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.classification import class_keys
from sparkloom_server.evaluation.detection import DetectionMetrics
from sparkloom_server.evaluation.tallies import Tally
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.arithmetic import in_fp32
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.timm_backbone import without_timm
from sparkloom_server.tasks.base import Answers, Encoded, Predictor
from sparkloom_server.tasks.columns import files_of, is_list, is_number
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS, LabelReader, unknown_labels
from sparkloom_server.tasks.labels import Labels, is_class_type
from sparkloom_server.tasks.vision.augmentation import augment, coin
from sparkloom_server.tasks.vision.base import ImageTask, Size, stack
from sparkloom_server.tasks.vision.image_decoding import open_image

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DEFAULT_THRESHOLD = 0.5
# COCO's metrics look no further down an image's detections.
_MOST_SCORED = 100


class ObjectDetection(ImageTask[vision_tasks_pb2.ObjectDetection]):
    auto_class = "AutoModelForObjectDetection"
    architectures = ("ForObjectDetection",)
    packages = (*ImageTask.packages, "scipy", "pycocotools")
    scorer = DetectionMetrics()
    labels: Labels

    def training_columns(self) -> dict[str, str]:
        targets = {"boxes": self.spec.boxes or "boxes", "labels": self.spec.labels or "labels"}
        return {**self.input_columns(), **targets}

    def settle(self, schema: pa.Schema) -> list[str]:
        boxes, labels = schema.field("boxes").type, schema.field("labels").type
        nested = is_list(boxes) and is_list(boxes.value_type)
        side = boxes.value_type.value_type if nested else pa.null()
        if not is_number(side):
            raise DataError(
                f"The boxes column holds {boxes}. It needs an array of four numbers for each box."
            )
        if not (is_list(labels) and is_class_type(labels.value_type)):
            raise DataError(f"The labels column holds {labels}. It needs an array of strings or integers.")
        return super().settle(schema)

    def settle_pretrained(self) -> None:
        self.labels = Labels.from_config(self.folder.config).with_label_names(self.spec.label_names)

    def class_role(self) -> str:
        return "labels"

    def predictor(self, options: InferenceOptions) -> Predictor:
        threshold = options.threshold if options.HasField("threshold") else _DEFAULT_THRESHOLD
        box = pa.struct([(corner, pa.float32()) for corner in _CORNERS])
        fields = [("label", self.labels.arrow_type), ("score", pa.float32()), ("box", box)]
        output_type = pa.list_(pa.struct(fields))

        def as_object(label: float, *numbers: float) -> dict[str, Any]:
            corners = dict(zip(_CORNERS, numbers[:4], strict=True))
            return {"label": self.labels.values[int(label)], "score": numbers[4], "box": corners}

        def decode(output: Any, sizes: list[Size]) -> pa.Array:
            images = self._detections(output, sizes, threshold)
            return pa.array([[as_object(*found) for found in image] for image in images], output_type)

        def run(engine: Engine, rows: pa.Table) -> Answers:
            return self.predict_images(engine, rows, options.batch_size, decode, output_type)

        return Predictor(("image",), output_type, run, frozenset({"batch_size", "threshold"}))

    def backbone(self, model: Any) -> torch.nn.Module:
        # YOLOS is a vision transformer with heads, and has no separate backbone.
        return getattr(model.base_model, "backbone", model.base_model)

    def config_for_training(self) -> dict[str, Any]:
        if not self.labels:
            raise DataError("No image has a box, so there is nothing to learn.")
        return self.labels.as_config()

    def load_weights(self, imposed: Mapping[str, Any], *, for_training: bool) -> Any:
        try:
            with without_timm(self.folder) as folder:
                model = folder.load_model(self.auto_class, imposed, for_training=for_training)
        except ImportError as error:
            reason = str(error).strip().split(". ")[0]
            raise SetupError(f"{reason}. Install it on the executors, or choose another model.") from None
        # torch cannot match boxes in 16 bits.
        model.loss_function = partial(in_fp32, model.loss_function)
        return model

    def encode(self, rows: pa.Table) -> Encoded:
        sizes, counts = self.usable_images(rows)
        usable = rows.take(pa.array(list(sizes), pa.int32()))
        if usable["labels"].combine_chunks().flatten().null_count:
            raise RowError("An array of labels holds a null. Give every box a label.")
        reader = LabelReader(self.labels, rows.schema.field("labels"), self.spec.label_names)
        ids = iter(reader.ids(usable["labels"].combine_chunks().flatten()).to_pylist())
        boxes, labels = [], []
        for size, stated, names in zip(sizes.values(), usable["boxes"], usable["labels"], strict=True):
            if len(stated) != len(names):
                raise RowError(
                    f"An image has {len(stated)} boxes but {len(names)} labels. Give each box one."
                )
            corners = self._within_image(stated.as_py(), size)
            has_area = (corners[:, 2:] > corners[:, :2]).all(axis=1)
            counts["skipped_boxes"] += int((~has_area).sum())
            boxes.append(corners[has_area].tolist())
            labels.append(np.fromiter(ids, np.int32, len(names))[has_area])
        examples = {
            "image": files_of(usable, "image"),
            "boxes": pa.array(boxes, pa.list_(pa.list_(pa.float32()))),
            "labels": pa.array(labels, pa.list_(pa.int32())),
        }
        return reader.encoded(pa.table(examples), counts)

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        """Lists with an entry an image, since their shapes may differ."""
        changes = set(self.spec.augment if training else ())
        batch: Batch = {"inputs": [], "labels": [], "sizes": [], **unknown_labels(examples)}
        for example in examples.to_pylist():
            image = augment(open_image(example["image"]), changes - {"flip"})
            corners = torch.tensor(example["boxes"]).reshape(-1, 2, 2) / torch.tensor(image.size)
            boxes = torch.cat([corners.mean(dim=1), corners[:, 1] - corners[:, 0]], dim=1)
            if "flip" in changes and coin():
                image = ImageOps.mirror(image)
                boxes[:, 0] = 1 - boxes[:, 0]
            ids = torch.tensor(example["labels"], dtype=torch.int64)
            batch["inputs"].append(self.model_inputs(image))
            batch["labels"].append({"class_labels": ids, "boxes": boxes})
            batch["sizes"].append(image.size)
        return batch

    def weight(self, batch: Batch) -> float:
        return len(batch["labels"])

    def loss(self, engine: Any, batch: Batch) -> torch.Tensor:
        """The model's own, counted once an image, with a forward pass for each shape of image."""
        by_shape = defaultdict(list)
        for row, inputs in enumerate(batch["inputs"]):
            by_shape[inputs["pixel_values"].shape].append(row)
        losses = []
        for rows in by_shape.values():
            if (output := self.output_for(engine, batch, rows)) is None:
                # A loss that ends the job as any other NaN does.
                return (
                    next(each for each in engine.module.parameters() if each.requires_grad).sum() * torch.nan
                )
            losses.append(len(rows) * output.loss.float())
        return torch.stack(losses).sum()

    def output_for(self, engine: Engine, batch: Batch, rows: list[int]) -> Any:
        """For rows of one shape. None if the model has diverged: its loss refuses boxes that are NaN."""
        inputs = stack([batch["inputs"][row] for row in rows])
        targets = [batch["labels"][row] for row in rows]
        if UNKNOWN_LABELS in batch:
            known = [each["class_labels"] < len(self.labels) for each in targets]
            targets = [
                {name: each[name][kept] for name in each} for each, kept in zip(targets, known, strict=True)
            ]
        try:
            return engine(**inputs, labels=targets)
        except ValueError as error:
            if "nan" in str(error) and "(corner) format" in str(error):
                return None
            raise

    def loss_terms(self) -> object:
        return super().loss_terms(), self.folder.config.get("model_type")

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        """One image at a time: the model's loss divides by the boxes in a batch, so it does not add up."""
        tally: Tally = {"loss": 0.0, "images": []}
        keys = class_keys(len(self.labels), batch.get(UNKNOWN_LABELS, ()))
        for row, (target, size) in enumerate(zip(batch["labels"], batch["sizes"], strict=True)):
            output = self.output_for(engine, batch, [row])
            centres, extents = (target["boxes"].cpu() * torch.tensor([*size, *size])).split(2, dim=1)
            corners = torch.cat([centres - extents / 2, centres + extents / 2], dim=1).tolist()
            truth = [
                [keys[label], *box]
                for label, box in zip(target["class_labels"].tolist(), corners, strict=True)
            ]
            found = [] if output is None else self._detections(output, [size], 0)[0][:_MOST_SCORED]
            tally["images"].append({"truth": truth, "found": found})
            tally["loss"] += np.nan if output is None else output.loss.item()
        return tally

    def _within_image(self, boxes: list[Any], size: Size) -> np.ndarray:
        corners = to_corners(boxes, self.spec.box_format or "xyxy")
        limits = np.array([*size, *size])
        if self.spec.normalized_boxes and (corners > 2).any():
            raise RowError(f"normalized_boxes is set, but the boxes {str(boxes)[:80]} seem to be in pixels.")
        return (corners * limits if self.spec.normalized_boxes else corners).clip(0, limits)

    def _detections(self, output: Any, sizes: list[Size], threshold: float) -> list[list[list[float]]]:
        """For each image, rows of class, corners and score, with the surest first."""
        heights_first = [(height, width) for width, height in sizes]
        images = self.processor.post_process_object_detection(
            _OnHost(output), threshold=threshold, target_sizes=heights_first
        )
        tables = [
            torch.column_stack([image[name].float() for name in ("labels", "boxes", "scores")])
            for image in images
        ]
        return [table[table[:, -1].argsort(descending=True, stable=True)].tolist() for table in tables]


def to_corners(boxes: list[Any], box_format: str) -> np.ndarray:
    """One row a box: xmin, ymin, xmax, ymax."""
    for box in boxes:
        if box is None or len(box) != 4 or not all(side is not None and math.isfinite(side) for side in box):
            raise RowError(f"A box must be four finite numbers, not {str(box)[:80]}.")
    first, second = np.split(np.array(boxes, dtype=np.float64).reshape(-1, 4), 2, axis=1)
    by_format = {
        "xyxy": (first, second),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }
    low, high = by_format[box_format]
    if (high < low).any():
        box = boxes[np.argwhere(high < low)[0, 0]]
        raise RowError(f"Read as {box_format}, the box {box} has a negative size. Check box_format.")
    return np.hstack([low, high])


class _OnHost:
    """A model's output for its processor, which would wait for a GPU several times for each image."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._output, name)
        return value.cpu() if isinstance(value, torch.Tensor) else value


TASK = ObjectDetection
