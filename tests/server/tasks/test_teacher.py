"""A student learns from a teacher's probabilities, on rows without labels."""

import pytest
import torch
import transformers
from torch.nn import functional

import sparkloom as sl
from sparkloom.ml import Estimator
from tests.server.tasks.jobs import PLAIN_SGD, train
from tests.server.tasks.text.test_zero_shot_classification import nli
from tests.server.tasks.text.text_models import causal, roberta_bytes, tiny
from tests.server.tasks.vision import pictures
from tests.topics import LABELS, tiny_classifier, tiny_encoder, topic_rows

TEXTS = [row["text"] for row in topic_rows(96)]


def test_a_student_with_another_tokenizer_learns_without_labels(loom, topics):
    student, held_out = (
        tiny("roberta", "AutoModel", roberta_bytes, initializer_range=0.05),
        topic_rows(30, seed=1),
    )
    _, model = train(
        loom,
        student,
        {"body": [*TEXTS * 2, None]},
        task=sl.TextClassification(text="body"),
        teacher=topics,
        validation=[{"body": row["text"], "label": row["label"]} for row in held_out],
        workers=2,
        epochs=12,
        batch_size=8,
        learning_rate=5e-3,
    )
    assert model.labels == topics.labels
    assert model.metrics["accuracy"] > 0.8


@torch.no_grad()
def test_the_loss_is_the_divergence_from_a_language_models_choices(loom):
    teacher = loom.pretrained(causal().as_uri())
    options = {"template": "{text}:", "choices": list(reversed(LABELS))}
    job, _ = train(
        loom,
        tiny_classifier(),
        {"text": TEXTS[:8]},
        task=sl.TextClassification(label_names=LABELS),
        teacher=teacher,
        teacher_options=options,
        max_steps=1,
        batch_size=8,
        **PLAIN_SGD,
    )
    answers = teacher.predict(TEXTS[:8], all_scores=True, **options)
    scores = [{each["label"]: each["score"] for each in row["scores"]} for row in answers]
    taught = (torch.tensor([[row[label] for label in LABELS] for row in scores]).log() / 2).softmax(1)
    inputs = transformers.AutoTokenizer.from_pretrained(tiny_classifier())(
        TEXTS[:8], padding=True, return_tensors="pt"
    )
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_classifier())(
        **inputs
    ).logits
    expected = 4 * functional.kl_div((logits / 2).log_softmax(1), taught, reduction="batchmean")
    assert job.history()[0]["loss"] == pytest.approx(expected.item(), rel=1e-3)


def test_the_spaces_around_a_choice_are_no_part_of_its_label(loom):
    teacher, options = loom.pretrained(causal().as_uri()), {"template": "{text}:", "chat": False}
    _, model = train(
        loom,
        tiny_encoder(),
        {"text": TEXTS[:8]},
        task=sl.TextClassification(),
        teacher=teacher,
        teacher_options={**options, "choices": [" a", " b\n"]},
        validation=[{"text": TEXTS[0], "label": label} for label in "ab"],
    )
    assert (model.labels, model.metrics["accuracy"]) == (["a", "b"], 0.5)


def test_a_student_has_the_classes_that_its_teacher_never_chose(loom, topics):
    _, model = train(
        loom, tiny_encoder(), {"text": ["cat dog"] * 4}, task=sl.TextClassification(), teacher=topics
    )
    assert model.labels == topics.labels


def test_a_zero_shot_teacher_gives_several_labels_and_a_fraction_validates(loom):
    task = sl.ZeroShotClassification(labels=["cat", "rome"], multi_label=True)
    _, model = train(
        loom,
        tiny_encoder(),
        {"text": TEXTS},
        task=sl.TextClassification(),
        teacher=loom.pretrained(nli().as_uri(), task=task),
        validation=0.25,
    )
    assert (model.labels, type(model.predict(["cat"])[0]["label"])) == (["cat", "rome"], list)
    assert model.metrics["loss"] > 0


def test_an_image_classifier_teaches_too(loom):
    folder, rows, task = pictures.tiny_image_model("vit"), pictures.rectangles(8, 0), sl.ImageClassification()
    _, teacher = train(loom, folder, rows, task=task)
    job, student = train(loom, folder, rows.select(["image"]), task=task, teacher=teacher)
    assert (student.labels, job.info()["counts"]["examples"]) == (teacher.labels, 8)


def test_refusals(loom, topics):
    rows, classify = {"text": TEXTS[:4]}, sl.TextClassification()
    with pytest.raises(sl.PlanError, match="classifier, or a language model with choices"):
        train(loom, tiny_classifier(), rows, task=classify, teacher=loom.pretrained(causal().as_uri()))
    with pytest.raises(sl.PlanError, match="Only TextClassification and ImageClassification"):
        train(loom, causal(), rows, task=sl.CausalLM(), teacher=topics)
    with pytest.raises(sl.PlanError, match="teacher"):
        train(loom, tiny_classifier(), rows, task=classify, teacher_options={"choices": ["a", "b"]})


def test_a_sweep_and_an_estimator_take_a_teacher_by_name(loom, topics):
    base, rows = tiny_encoder().as_uri(), loom.spark.createDataFrame([("cat dog",)] * 4, "text string")
    options = {"task": sl.TextClassification(), "teacher": "topics", "max_steps": 1}
    sweep = loom.sweep(base, rows, search={"seed": [1]}, validation=topic_rows(3), **options)
    assert sweep.wait(timeout=300, progress=False).labels == topics.labels
    Estimator(base, name="taught", **options).fit(rows)
    assert loom.model("taught").labels == topics.labels
