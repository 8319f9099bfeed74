"""A stored student, as its user meets it. test_trips.py has its downloads."""

import json
from itertools import product

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import sparkloom as sl
from sparkloom_server.tasks.labels import Labels
from tests.comparing import near
from tests.server.tasks.jobs import train, values_of
from tests.server.tasks.students import logits_of, student_folder
from tests.server.tasks.text import text_models
from tests.server.tasks.vision import pictures
from tests.topics import LABELS, tiny_classifier, tiny_encoder, topic_rows

CLASSES = [30, 10, 20]
ROWS = [
    {"title": title, "body": body, "year": 2000 + len(body)}
    for title, body in product(["ada", "the cat", "rome"], text_models.sentences(4))
]


def vectors_of(rows, most=64):
    model = SentenceTransformer(str(text_models.encoder()), device="cpu")
    model.max_seq_length, model[1].pooling_mode = most, "max"
    return model.encode(["{title}\n{body}\n{year}".format(**row) for row in rows])


@pytest.fixture(scope="module")
def folder():
    labels, columns = Labels([*CLASSES], "int32"), ["title", "body", "year"]
    return student_folder(text_models.encoder(), columns, labels, embedding={"pooling": "max"})


@pytest.fixture(scope="module")
def student(loom, folder):
    return loom.upload(folder, name="probed", progress=False)


@pytest.fixture(scope="module")
def logits(folder):
    return logits_of(folder, vectors_of(ROWS))


def test_it_answers_as_its_probe_does_on_the_librarys_vectors(loom, student, folder, logits):
    rows = [*ROWS, {**ROWS[0], "year": None}]
    *found, last = values_of(student.transform(rows, logits=True, all_scores=True), "prediction")
    assert (student.labels, last) == (CLASSES, None)
    assert [each["logits"] for each in found] == near(logits.tolist())
    assert [each["label"] for each in found] == [CLASSES[each] for each in logits.argmax(-1)]
    assert [[each["score"] for each in row["scores"]] for row in found] == near(logits.softmax(-1).tolist())
    student.register("probed")
    [row] = loom.spark.sql("SELECT probed('{title}', '{body}', {year}) AS p".format(**ROWS[0])).collect()
    assert row.p.score == near(found[0]["score"])
    [cut] = student.predict(ROWS[:1], max_length=3, logits=True, details=True)
    assert (cut["logits"], cut["truncated"]) == (
        near(logits_of(folder, vectors_of(ROWS[:1], 3))[0].tolist()),
        True,
    )


def test_it_is_evaluated_compared_and_finds_mistakes(loom, student, logits):
    best = logits.argmax(-1)
    given = torch.cat([logits[:1].argmin(-1), best[1:]])
    rows = [{**row, "label": CLASSES[each]} for row, each in zip(ROWS, given, strict=True)]
    result = student.evaluate(rows)
    assert result["accuracy"] == near(11 / 12)
    assert result["loss"] == near(torch.nn.functional.cross_entropy(logits, given).item())
    other = loom.pretrained(
        student_folder(tiny_encoder(), student.input_columns, Labels([*CLASSES], "int32")).as_uri()
    )
    with pytest.warns(sl.EvaluationWarning, match="an interval needs"):
        compared = loom.compare([student, other], rows)
    assert [each["value"] for each in compared.figures if each["metric"] == "accuracy"] == near(
        [11 / 12, other.evaluate(rows)["accuracy"]]
    )
    [worst] = student.mistakes(rows).limit(1).collect()
    assert (worst.body, worst.suggested_label) == (ROWS[0]["body"], CLASSES[best[0]])


def test_a_download_in_another_precision_keeps_the_probe(loom, student, logits, tmp_path):
    folder = student.download(tmp_path, precision="fp16", progress=False)
    assert transformers.AutoModel.from_pretrained(folder).dtype == torch.float16
    again = loom.pretrained(folder.as_uri(), task=sl.ProbeClassification(text="heading"))
    assert (again.input_columns, again.labels) == (["heading", "body", "year"], CLASSES)
    found = again.predict([tuple(row.values()) for row in ROWS], logits=True)
    torch.testing.assert_close(torch.tensor([each["logits"] for each in found]), logits, atol=0.1, rtol=0)


def test_opened_for_its_vectors_it_keeps_its_pooling(loom, student, folder):
    for source in (folder.as_uri(), student):
        found = loom.pretrained(source, task=sl.Embedding()).predict(
            ["{title}\n{body}\n{year}".format(**ROWS[0])]
        )
        assert found == near(vectors_of(ROWS[:1]).tolist())


def test_a_student_of_images(loom, tmp_path):
    encoder = pictures.tiny_image_model("convnext")
    folder = student_folder(encoder, ["photo"], Labels([False, True], "bool"), image_embedding={})
    student, photos = loom.pretrained(folder.as_uri()), [pictures.noise(40, 40, seed) for seed in range(3)]
    pixels = transformers.AutoImageProcessor.from_pretrained(encoder)(photos, return_tensors="pt")
    with torch.no_grad():
        logits = logits_of(
            folder, transformers.AutoModel.from_pretrained(encoder)(**pixels).pooler_output.numpy()
        )
    photos[1].save(tmp_path / "photo.png")
    inputs = [b"\0", photos[0], None, str(tmp_path / "photo.png"), pictures.file_of(photos[2])]
    found = student.predict(inputs, logits=True, details=True)
    assert [each["logits"] for each in found] == near([None, logits[0].tolist(), None, *logits[1:].tolist()])
    assert "damaged" in found[0]["error"]
    rows = [{"photo": file, "label": found[4]["label"]} for file in (inputs[0], inputs[4])]
    with pytest.warns(UserWarning, match="1 "):
        assert student.evaluate(rows)["accuracy"] == 1


def test_its_classes_are_not_taken_for_those_of_its_encoders_old_head(loom):
    folder = student_folder(tiny_classifier(), ["text"], Labels([*reversed(LABELS)], "string"))
    model = train(loom, folder, topic_rows(6), task=sl.TextClassification(), max_steps=1)[1]
    assert model.labels == list(LABELS)


def test_what_cannot_work_is_refused(loom, student):
    with pytest.raises(sl.PlanError, match="cannot be used to train"):
        train(loom, student, topic_rows(4), task=sl.ProbeClassification(text="text"))
    with pytest.raises(sl.PlanError, match=r"has no probe\.safetensors"):
        loom.pretrained(tiny_encoder().as_uri(), task=sl.ProbeClassification())
    folder = student_folder(tiny_encoder(), ["text"])
    with pytest.raises(sl.PlanError, match="reads only text"):
        loom.pretrained(folder.as_uri(), task=sl.ProbeClassification(image="photo"))
    (folder / "probe.safetensors").write_bytes(b"cut short")
    with pytest.raises(sl.PlanError, match=r"probe\.safetensors is damaged"):
        loom.pretrained(folder.as_uri()).predict(["cat"])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    with pytest.raises(sl.PlanError, match="its classes are unknown"):
        loom.upload(folder, name="probed", progress=False)
