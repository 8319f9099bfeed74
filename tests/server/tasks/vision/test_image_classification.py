import pyarrow as pa
import pytest
import torch
import transformers

from sparkloom import ImageClassification
from sparkloom_protos.errors import DataError, PlanError
from tests.server.tasks import by_hand
from tests.server.tasks.by_hand import loss_of
from tests.server.tasks.vision.pictures import file_of, noise, opened, rectangles, save_tiny_model

ROWS = rectangles(48)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = ("vit", "grey-vit", "resnet")
    return {name: save_tiny_model(name, tmp_path_factory.mktemp(name)) for name in names}


def start(folder, rows=ROWS, **options):
    task = by_hand.for_training(ImageClassification(**options), folder, rows)
    torch.manual_seed(0)
    return task, task.load_model(for_training=True)


@pytest.mark.parametrize("name", ["vit", "grey-vit", "resnet"])
def test_it_learns_and_the_saved_model_opens_in_plain_transformers(folders, name, tmp_path):
    task, model = start(folders[name])
    by_hand.fit(task, model, ROWS, steps=40, lr=3e-3)
    held_out = rectangles(12, seed=1)
    assert by_hand.evaluate(task, model, held_out)["accuracy"] > 0.9

    task.save_model(model, tmp_path)
    task.save_processor(tmp_path)
    plain = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    answers = by_hand.predict(task, model, held_out, logits=True, batch_size=5)
    for file, answer in zip(held_out["image"].to_pylist(), answers, strict=True):
        image = opened(file).convert("L" if name == "grey-vit" else "RGB")
        logits = plain(**processor(image, return_tensors="pt")).logits[0]
        assert answer["logits"] == pytest.approx(logits.tolist(), abs=1e-4)
        assert answer["label"] == plain.config.id2label[int(logits.argmax())]


def test_unusable_images_give_null_and_are_counted(folders):
    good, strip = file_of(noise(20, 30)), file_of(noise(1, 500))
    rows = pa.table({"image": [b"junk", good, strip, good], "label": ["red", "blue", "red", "red"]})
    task, model = start(folders["resnet"], rows)
    encoded = by_hand.encode(task, rows)
    assert encoded.examples["labels"].to_pylist() == [0, 1]
    assert encoded.counts == {"corrupt_images": 1, "oversized_images": 1, "skipped_rows": 2}
    assert [answer is None for answer in by_hand.predict(task, model, rows)] == [True, False, True, False]
    assert by_hand.predict(task, model, rows.slice(0, 1)) == [None]
    assert len(by_hand.encode(task, rows.slice(0, 1)).examples) == 0


def test_a_datasets_image_column_reads_as_its_bytes(folders):
    structs = [{"bytes": file, "path": None} for file in ROWS["image"].to_pylist()[:3]]
    rows = pa.table({"image": [*structs, {"bytes": None, "path": "a.png"}], "label": ROWS["label"][:4]})
    task, model = start(folders["vit"], rows)
    assert by_hand.predict(task, model, rows) == [*by_hand.predict(task, model, ROWS.slice(0, 3)), None]
    assert len(by_hand.encode(task, rows).examples) == 3


def test_an_array_of_labels_is_multi_label(folders):
    rows = ROWS.drop_columns("labels").append_column(
        "labels", [[[label, "shape"] for label in ROWS["label"].to_pylist()]]
    )
    task, model = start(folders["vit"], rows, label="labels")
    by_hand.fit(task, model, rows, steps=40, lr=3e-3)
    assert [answer["label"] for answer in by_hand.predict(task, model, rows[:2])] == [
        ["blue", "shape"],
        ["red", "shape"],
    ]


def test_a_frozen_backbone_keeps_its_weights_and_batch_statistics(folders):
    task, model = start(folders["resnet"], freeze_backbone=True)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    by_hand.fit(task, model, ROWS, steps=2)
    changed = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
    assert changed == {"classifier.1.weight", "classifier.1.bias"}


def test_batch_norm_takes_a_last_batch_of_one_image(folders):
    task, model = start(folders["resnet"])
    batch = task.collate(by_hand.encode(task, ROWS[:1]).examples, training=True)
    assert loss_of(task, model.train(), batch).isfinite()
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("change", ["crop", "flip", "rotate", "color"])
def test_augmentation_follows_the_seed_and_spares_evaluation(folders, change):
    task, _ = start(folders["vit"], augment=[change])
    examples = by_hand.encode(task, ROWS[:8]).examples

    def pixels(seed, training):
        torch.manual_seed(seed)
        return task.collate(examples, training=training)["pixel_values"]

    assert pixels(0, True).equal(pixels(0, True))
    assert not pixels(0, True).equal(pixels(1, True))
    assert pixels(0, False).equal(pixels(1, False))


def test_image_size_is_used_and_saved(folders, tmp_path):
    task, _ = start(folders["resnet"], image_size=48)
    batch = task.collate(by_hand.encode(task, ROWS[:2]).examples, training=False)
    task.save_processor(tmp_path)
    saved = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert batch["pixel_values"].shape == (2, 3, 48, 48)
    assert saved(opened(ROWS["image"][0].as_py())).pixel_values[0].shape == (3, 48, 48)
    with pytest.raises(PlanError, match="reads images of 32 pixels"):
        start(folders["vit"], image_size=48)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": ["cat.jpg", "dog.jpg"], "label": [0, 1]}, "binaryFile"),
        ({"image": [b"", b""], "label": [b"a", b"b"]}, "label column holds binary"),
        ({"image": [b"", b""], "label": ["cat", "cat"]}, "two or more"),
    ],
)
def test_columns_that_do_not_fit_are_refused(folders, columns, message):
    with pytest.raises(DataError, match=message):
        start(folders["vit"], pa.table(columns))


def test_a_model_without_an_image_processor_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(PlanError, match="no image processor"):
        start(tmp_path)
