"""How well predicted boxes match the true ones, by COCO's measures."""

from __future__ import annotations

import contextlib
import io
import math
from typing import Any

from sparkloom_server.evaluation.tallies import FEWEST_ANSWERS, NEXT_TO_NOTHING, Metrics, Tally

# Positions in pycocotools' summary.
COCO_METRICS = {"map": 0, "map_50": 1, "map_75": 2, "mar_100": 8}


class DetectionMetrics(Metrics):
    names = tuple(COCO_METRICS)
    groups = Metrics.groups // 4

    def compute(self, tally: Tally) -> dict[str, float]:
        return {**coco_metrics(tally["images"]), "loss": tally["loss"] / len(tally["images"])}

    def guessing(self, tally: Tally) -> str | None:
        if sum(len(image["truth"]) for image in tally["images"]) < FEWEST_ANSWERS:
            return None
        score = coco_metrics(tally["images"])["map_50"]
        return f"its map_50 is {score:.3f}" if score < NEXT_TO_NOTHING else None


def coco_metrics(images: list[dict[str, Any]]) -> dict[str, float]:
    """Each image has `truth`, rows of class and corners, and `found`, rows of class, corners and score."""
    from pycocotools.cocoeval import COCOeval

    if not any(image["truth"] for image in images):
        return dict.fromkeys(COCO_METRICS, math.nan)
    unknown = sorted({box[0] for image in images for box in image["truth"] if isinstance(box[0], str)})
    # Classes that the model lacks come as text. Its own are numbered from 0.
    numbers = {key: -number for number, key in enumerate(unknown, 1)}
    # It prints as it goes.
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(images, "truth", numbers), _as_coco(images, "found", {}), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: float(evaluation.stats[position]) for name, position in COCO_METRICS.items()}


def _as_coco(images: list[dict[str, Any]], key: str, numbers: dict[str, int]) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images):
        for label, xmin, ymin, xmax, ymax, *score in image[key]:
            annotations.append(
                {
                    # From 1, since it takes 0 for no match.
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": int(numbers.get(label, label)),
                    "bbox": [xmin, ymin, xmax - xmin, ymax - ymin],
                    "area": (xmax - xmin) * (ymax - ymin),
                    "iscrowd": 0,
                    "score": score[0] if score else 1,
                }
            )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": label} for label in {found["category_id"] for found in annotations}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
