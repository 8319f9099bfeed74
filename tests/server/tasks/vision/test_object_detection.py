import math

import pyarrow as pa
import pytest
import torch
import transformers

from sparkloom import ObjectDetection
from sparkloom_protos.errors import DataError
from sparkloom_server.evaluation.detection import coco_metrics
from tests.server.tasks import by_hand
from tests.server.tasks.by_hand import loss_of, weight_of
from tests.server.tasks.vision.pictures import file_of, noise, opened, rectangles, save_tiny_model

ROWS = rectangles(12)
WIDE = file_of(noise(100, 50))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_tiny_model(name, tmp_path_factory.mktemp(name)) for name in ("yolos", "detr")}


def start(folder, rows=ROWS, **options):
    task = by_hand.for_training(ObjectDetection(**options), folder, rows)
    torch.manual_seed(0)
    return task, task.load_model(for_training=True)


def one_image(boxes, labels):
    return pa.table({"image": [WIDE], "boxes": [boxes], "labels": pa.array([labels], pa.list_(pa.string()))})


def batch_of(task, rows, training=False):
    return task.collate(by_hand.encode(task, rows).examples, training=training)


def test_a_small_detector_learns_generated_shapes(folders):
    training, held_out = rectangles(400), rectangles(30, seed=1)
    task, model = start(folders["yolos"], training)
    assert by_hand.evaluate(task, model, held_out)["map_50"] < 0.1
    by_hand.fit(task, model, training, steps=120)
    by_hand.fit(task, model, training, steps=80, lr=3e-4)
    assert by_hand.evaluate(task, model, held_out)["map_50"] > 0.5


@pytest.mark.parametrize("name", ["yolos", "detr"])
def test_each_image_gets_what_plain_transformers_gives_it_alone(folders, name):
    task, model = by_hand.as_pretrained(ObjectDetection(), folders[name])
    rows = pa.table({"image": [b"junk", *ROWS["image"].to_pylist()]})
    corrupt, *answers = by_hand.predict(task, model, rows, threshold=0.01, batch_size=4)
    assert corrupt is None
    plain = transformers.AutoModelForObjectDetection.from_pretrained(folders[name])
    processor = transformers.AutoImageProcessor.from_pretrained(folders[name])
    for file, found in zip(ROWS["image"].to_pylist(), answers, strict=True):
        image = opened(file)
        output = plain(**processor(image, return_tensors="pt"))
        (wanted,) = processor.post_process_object_detection(output, 0.01, [(image.height, image.width)])
        order = wanted["scores"].argsort(descending=True)
        assert [one["label"] for one in found] == [f"LABEL_{label}" for label in wanted["labels"][order]]
        torch.testing.assert_close(torch.tensor([one["score"] for one in found]), wanted["scores"][order])
        corners = torch.tensor([list(one["box"].values()) for one in found])
        torch.testing.assert_close(corners, wanted["boxes"][order], atol=1e-3, rtol=0)
    assert by_hand.predict(task, model, ROWS[:1], threshold=1) == [[]]


def test_the_loss_is_that_of_plain_transformers_on_coco_annotations(folders):
    rows = one_image([[10, 5, 30, 20], [50, 10, 40, 30]], ["b", "a"])
    task, model = start(folders["detr"], rows, box_format="xywh")
    objects = [
        {"bbox": box, "category_id": label, "area": 1}
        for box, label in zip(rows["boxes"][0].as_py(), [1, 0], strict=True)
    ]
    annotations = {"image_id": 0, "annotations": objects}
    plain = model(**task.processor(opened(WIDE), annotations=annotations, return_tensors="pt")).loss
    torch.testing.assert_close(loss_of(task, model, batch_of(task, rows)), plain)


@pytest.mark.parametrize(
    ("box", "options"),
    [
        ([10, 5, 40, 25], {}),
        ([10, 5, 30, 20], {"box_format": "xywh"}),
        ([25, 15, 30, 20], {"box_format": "cxcywh"}),
        ([0.25, 0.3, 0.3, 0.4], {"box_format": "cxcywh", "normalized_boxes": True}),
    ],
)
def test_every_box_format_gives_the_same_target(folders, box, options):
    rows = one_image([box], ["a"])
    task, _ = start(folders["yolos"], rows, **options)
    assert batch_of(task, rows)["labels"][0]["boxes"][0].tolist() == pytest.approx([0.25, 0.3, 0.3, 0.4])


def test_a_flip_moves_the_boxes_with_the_image(folders):
    rows = one_image([[10, 5, 40, 25]], ["a"])
    task, _ = start(folders["yolos"], rows, augment=["flip"])
    upright, seen = batch_of(task, rows)["inputs"][0]["pixel_values"], set()
    for _ in range(8):
        batch = batch_of(task, rows, training=True)
        flipped = not batch["inputs"][0]["pixel_values"].equal(upright)
        seen.add((flipped, round(batch["labels"][0]["boxes"][0, 0].item(), 3)))
    assert seen == {(False, 0.25), (True, 0.75)}


def test_boxes_are_clipped_and_those_without_area_are_counted(folders):
    rows = one_image([[5, 5, 5, 9], [90, -4, 120, 20], [200, 0, 210, 9]], ["a", "b", "c"])
    encoded = by_hand.encode(start(folders["yolos"], rows)[0], rows)
    assert encoded.examples.drop_columns("image").to_pylist() == [
        {"boxes": [[90, 0, 100, 20]], "labels": [1]}
    ]
    assert encoded.counts["skipped_boxes"] == 2


def test_images_without_objects_and_of_any_shape_train(folders):
    empty = {"image": WIDE, "label": "", "boxes": [], "labels": []}
    rows = pa.Table.from_pylist([empty, {**empty, "image": b"junk"}, *ROWS.to_pylist()], ROWS.schema)
    task, model = start(folders["detr"], rows, freeze_backbone=True)
    batch = batch_of(task, rows, training=True)
    loss_of(task, model.train(), batch).backward()
    assert weight_of(task, batch) == 13
    assert all((weight.grad is None) == (".backbone." in name) for name, weight in model.named_parameters())
    assert math.isnan(by_hand.evaluate(task, model, rows[:1])["map"])
    assert len(by_hand.encode(task, rows[1:2]).examples) == 0


def test_evaluation_does_not_depend_on_the_batches(folders):
    task, model = start(folders["yolos"])
    assert by_hand.evaluate(task, model, ROWS, 12) == pytest.approx(by_hand.evaluate(task, model, ROWS, 5))


def test_a_diverged_model_gives_a_nan_loss_rather_than_an_obscure_error(folders):
    task, model = start(folders["yolos"])
    torch.nn.init.constant_(model.vit.layernorm.weight, math.nan)
    assert loss_of(task, model, batch_of(task, ROWS)).isnan()
    assert math.isnan(by_hand.evaluate(task, model, ROWS)["loss"])


@pytest.mark.parametrize(
    ("found", "wanted"),
    [
        ([[0, 0, 0, 10, 10, 0.9]], {"map": 1, "map_50": 1, "map_75": 1}),
        # An overlap of 0.72 passes 5 of the 10 thresholds from 0.5 to 0.95.
        ([[0, 0, 0, 10, 7.2, 0.9]], {"map": 0.5, "map_50": 1, "map_75": 0}),
        ([[0, 50, 50, 60, 60, 0.9], [0, 0, 0, 10, 10, 0.8]], {"map": 0.5, "mar_100": 1}),
        ([[1, 0, 0, 10, 10, 0.9]], {"map": 0}),
        ([], {"map": 0}),
    ],
)
def test_map_of_cases_worked_out_on_paper(found, wanted, capsys):
    metrics = coco_metrics([{"truth": [[0, 0, 0, 10, 10]], "found": found}])
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("boxes", "labels", "options", "message"),
    [
        ([[60, 5, 30, 20]], ["a"], {}, "Check box_format"),
        ([[1, 2, 3]], ["a"], {}, "four finite numbers"),
        ([[1, 2, math.nan, 4]], ["a"], {}, "four finite numbers"),
        ([[1, 2, 3, 4], None], ["a", "a"], {}, "four finite numbers"),
        ([[1, 2, 3, 4]], ["a", "b"], {}, "1 boxes but 2 labels"),
        ([[1, 2, 3, 4], [1, 2, 3, 4]], ["a", None], {}, "holds a null"),
        ([[1, 2, 30, 40]], ["a"], {"normalized_boxes": True}, "in pixels"),
        ([1, 2, 3, 4], ["a"], {}, "boxes column holds"),
    ],
)
def test_faulty_boxes_are_named(folders, boxes, labels, options, message):
    rows = one_image(boxes, labels)
    with pytest.raises(DataError, match=message):
        by_hand.encode(start(folders["yolos"], rows, **options)[0], rows)
