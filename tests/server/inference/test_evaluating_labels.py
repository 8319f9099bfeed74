"""Evaluation matches labels by name, and counts those that the model lacks as wrong."""

import json
import math

import pyarrow as pa
import pytest
from seqeval import metrics as seqeval
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from torch import nn

import sparkloom as sl
from sparkloom_protos.errors import PlanError
from sparkloom_server.tasks.custom.hooks import HookedTask
from sparkloom_server.tasks.label_reader import LabelReader
from sparkloom_server.tasks.labels import Labels
from tests.comparing import near
from tests.server.coordinator.labels.labelled import evaluation, pretrained, submit, table
from tests.server.tasks import by_hand
from tests.server.tasks.text.text_models import TAGS, sentences, tagger
from tests.server.tasks.vision.pictures import rectangles, tiny_image_model
from tests.topics import LABELS, tiny_classifier, tiny_encoder

TEXT = sl.TextClassification()
TEXTS = sentences(6)


def guesses(task, model, rows, field="label"):
    return [answer[field] for answer in by_hand.predict(task, model, rows)]


@pytest.mark.parametrize("kind", ["text", "image", "custom"])
def test_an_unknown_label_is_wrong_and_is_reported(kind, tmp_path):
    custom = sl.CustomTask(
        model_fn=lambda: nn.Linear(1, 2), loss="cross_entropy", features="x", label="label"
    )
    options, base, inputs = {
        "text": (TEXT, tiny_encoder(), {"text": TEXTS}),
        "image": (sl.ImageClassification(), tiny_image_model("vit"), {"image": rectangles(6)["image"]}),
        "custom": (custom, tmp_path, {"x": [[float(x)] for x in range(6)]}),
    }[kind]
    job = submit(options, base, table(["a", "b"] * 3, **inputs))
    truth, model = ["x/y", "a", "z", "z", "b", "a"], job.build().module
    rows = table(truth, **inputs)
    result, guessed = evaluation(job.task, model, rows), guesses(job.task, model, rows)

    assert result.metrics["accuracy"] == near(metrics.accuracy_score(truth, guessed))
    assert result.metrics["f1"] == near(metrics.f1_score(truth, guessed, average="macro"))
    assert result.metrics["loss"] == near(evaluation(job.task, model, rows.take([1, 4, 5])).metrics["loss"])
    labels = [json.loads(each.label) for each in result.classes]
    assert (labels, [each.support for each in result.classes]) == (["a", "b", "z", "x/y"], [2, 1, 2, 1])
    pairs = [
        (labels[each.truth], labels[each.predicted]) for each in result.confusion for _ in range(each.count)
    ]
    assert sorted(pairs) == sorted(zip(truth, guessed, strict=True))
    assert result.counts["unknown_labels"] == 3 and "no label 'z', 'x/y'" in result.warnings[0]


def test_only_unknown_labels_give_no_loss():
    result = evaluation(*pretrained(TEXT, tiny_classifier()), table(["plaices"]))
    assert result.metrics["accuracy"] == 0 and math.isnan(result.metrics["loss"])
    assert "Did you mean 'places'" in result.warnings[0]


def test_an_unknown_label_among_several():
    options = sl.TextClassification(problem_type="multi_label_classification")
    task, model = pretrained(options, tiny_classifier())
    guessed = guesses(task, model, table(TEXTS, text=TEXTS))
    truth = [[*row, "new"] if number % 2 else row for number, row in enumerate(guessed)]
    result = evaluation(task, model, table(truth, text=TEXTS))
    marks = MultiLabelBinarizer().fit(truth).transform
    assert result.metrics["f1"] == near(metrics.f1_score(marks(truth), marks(guessed), average="macro"))
    assert (result.metrics["accuracy"], result.counts["unknown_labels"]) == (0.5, 3)


def test_an_unknown_tag_is_a_missed_entity():
    task, model = pretrained(sl.TokenClassification(), tagger())
    words = [["ada", "bob", "in", "rome"], ["the", "cat", "sat", "on"]]
    guessed = guesses(task, model, table([0, 0], text=words), "tags")
    truth = [["B-ORG", "I-ORG", *guessed[0][2:]], [*guessed[1][:3], "I-ORG"]]
    result = evaluation(task, model, table(truth, text=words))
    assert result.metrics["f1"] == near(seqeval.f1_score(truth, guessed))
    assert (result.metrics["accuracy"], result.counts["unknown_labels"]) == (5 / 8, 3)
    assert math.isfinite(result.metrics["loss"])


def test_an_unknown_object_is_a_class_that_is_never_found():
    task, model = pretrained(sl.ObjectDetection(), tiny_image_model("yolos"))
    rows = rectangles(2).select(["image"])
    best = [found[0] for found in by_hand.predict(task, model, rows, threshold=0.0)]
    boxes = [list(each["box"].values()) for each in best]

    def scores(extra):
        labels = [[each["label"], *extra] for each in best]
        with_boxes = rows.append_column("boxes", [[[box] * (1 + len(extra)) for box in boxes]])
        return evaluation(task, model, with_boxes.append_column("labels", [labels]))

    known, more, classes = scores([]), scores(["kite"]), len({each["label"] for each in best})
    assert known.metrics["map_50"] > 0 and more.counts["unknown_labels"] == 2
    assert more.metrics["map_50"] == near(known.metrics["map_50"] * classes / (classes + 1))
    assert more.metrics["loss"] == near(known.metrics["loss"])


@pytest.mark.parametrize("names", [LABELS[::-1], ["other", "PEOPLE", "PLACES", "ANIMALS"]])
def test_a_class_column_is_matched_by_name(names):
    task, model = pretrained(TEXT, tiny_classifier())
    truth = [*LABELS, "animals", "animals", "places"]
    numbers = [[name.lower() for name in names].index(label) for label in truth]
    expected = evaluation(task, model, table(truth, text=TEXTS))
    assert evaluation(task, model, table(numbers, names, text=TEXTS)) == expected

    seen = []
    hooked = HookedTask(task, metrics_fn=lambda predictions, labels: seen.extend(labels) or {})
    evaluation(hooked, model, table(numbers, names, text=TEXTS))
    assert sorted(seen) == sorted(truth)


def test_a_class_column_with_no_name_in_common_is_matched_by_number_aloud():
    task, model = pretrained(TEXT, tiny_classifier())
    result = evaluation(task, model, table([0, 1, 2], ["fauna", "folk", "sites"]))
    assert result.metrics == evaluation(task, model, table(LABELS)).metrics
    assert "matched by number" in result.warnings[0]
    assert evaluation(task, model, table([0, 1], ["x", "y"])).counts["unknown_labels"] == 2


def test_a_name_that_occurs_twice_is_told_apart_by_its_number():
    names = ["crane", "owl", "crane"]
    reader = LabelReader(Labels(names, "string"), table([0], names).schema.field("label"))
    assert reader.ids(pa.array([0, 1, 2])).to_pylist() == [0, 1, 2]


def test_names_that_are_numbers_do_not_shift_a_model_without_names():
    assert not Labels([0, 1, 2], "int64").goes_by_name(["1", "2", "3"])
    assert Labels([1, 2, 3], "int64").goes_by_name(["1", "2", "3"])


def test_label_names_do_not_rename_a_pretrained_taggers_head():
    words = [["ada", "bob", "in", "rome", "cat"]]
    tags = guesses(*pretrained(sl.TokenClassification(), tagger()), table([0], text=words), "tags")
    task, model = pretrained(sl.TokenClassification(label_names=TAGS[::-1]), tagger())
    rows = table([[TAGS[::-1].index(tag) for tag in tags[0]]], text=words)
    assert guesses(task, model, rows, "tags") == tags
    assert evaluation(task, model, rows).metrics["f1"] == 1


def test_label_names_rename_only_what_stays_in_place():
    assert pretrained(TEXT, tiny_classifier(), ["pets", "people", "x"])[0].labels.values == [
        "pets",
        "people",
        "x",
    ]
    with pytest.raises(PlanError, match="moves some of the model's labels and renames others"):
        pretrained(TEXT, tiny_classifier(), ["people", "pets", "x"])
