"""Each kind of large model and of student gives a stored student that answers as it did in the job."""

import base64
import json
from itertools import cycle, islice, product

import pytest

import sparkloom as sl
from tests.comparing import near
from tests.served import saying
from tests.server.coordinator.cascade.sorting import Sorter, asking, inputs, tickets
from tests.server.tasks.cases import ZERO_SHOT
from tests.server.tasks.jobs import train, values_of
from tests.server.tasks.students import student_folder
from tests.server.tasks.text import text_models
from tests.server.tasks.vision import pictures
from tests.topics import LABELS, tiny_encoder, topic_rows

pytestmark = pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")


def numbered(rows, count=240):
    return [{"id": number, **row} for number, row in enumerate(islice(cycle(rows), count))]


def photos():
    return numbered({"photo": file} for file in pictures.rectangles(60)["image"].to_pylist())


def cascade(loom, large, rows, to, **options):
    """The job, once its stored student has been seen to give the job's answers."""
    job = loom.score(large, rows, to=str(to), key="id", **{"agreement": 0.7, "seed": 0, **options})
    job.wait(timeout=300, progress=False)
    student, output = job.student, loom.spark.read.parquet(str(to)).orderBy("id")
    in_job, stored = values_of(output, "prediction"), values_of(student.transform(rows), "prediction")
    pairs = [pair for pair in zip(in_job, stored, strict=True) if pair[0]["model"] == job.report().student]
    assert len(pairs) == job.report().spared_rows > 0
    field = "label" if "label" in in_job[0] else "text"
    # 1 equals True.
    assert repr([first[field] for first, _ in pairs]) == repr([second["label"] for _, second in pairs])
    assert [first["score"] for first, _ in pairs] == near([second["score"] for _, second in pairs], 1e-3)
    return job


def test_a_classifier_of_integers_whose_student_is_its_own_lora_model(loom, tmp_path):
    rows = [{"body": row["text"], "label": 10 * LABELS.index(row["label"])} for row in topic_rows(240)]
    options = {"task": sl.TextClassification(text="body"), "lora": sl.LoRA(), "learning_rate": 0.03}
    large = train(loom, tiny_encoder(), rows, max_steps=20, **options)[1]
    student = cascade(loom, large, numbered(rows), tmp_path / "out", student=large).student
    assert (student.labels, student.input_columns) == ([0, 10, 20], ["body"])
    assert student.evaluate(rows)["accuracy"] > 0.5


def test_a_zero_shot_model_and_an_embedding_model_that_keeps_its_settings(loom, tmp_path):
    large = loom.pretrained(ZERO_SHOT.model().as_uri(), task=ZERO_SHOT.task)
    settings = sl.Embedding(pooling="max", max_length=6, text_prompt="the ")
    embedder = loom.pretrained(text_models.encoder().as_uri(), task=settings)
    texts = text_models.sentences(20)
    job = cascade(loom, large, numbered({"body": text} for text in texts), tmp_path / "out", student=embedder)
    assert loom.pretrained(job.student, task=sl.Embedding()).predict(texts) == near(embedder.predict(texts))


def test_an_image_classifier(loom, tmp_path):
    encoder = pictures.tiny_image_model("vit")
    task = sl.ImageClassification()
    large = train(loom, encoder, pictures.rectangles(32), task=task, max_steps=20, learning_rate=0.01)[1]
    options = {"input_columns": "photo", "student": encoder.as_uri()}
    assert cascade(loom, large, photos(), tmp_path / "out", **options).student.input_columns == ["photo"]
    with pytest.raises(sl.PlanError, match="reads text, and the large model is given only images"):
        cascade(loom, large, photos(), tmp_path / "other", **options | {"student": tiny_encoder().as_uri()})


def test_a_local_language_model_with_a_template_of_two_columns(loom, tmp_path):
    rows = numbered({"year": year, "word": word} for year, word in product((1, 2024), text_models.WORDS[:8]))
    options = {"template": "{year} {word}", "choices": ["a", "b"], "student": text_models.encoder().as_uri()}
    job = cascade(loom, text_models.causal().as_uri(), rows, tmp_path / "out", **options)
    assert job.student.input_columns == ["year", "word"]


@pytest.mark.parametrize("as_chats", [False, True], ids=["template", "chats"])
def test_an_endpoint_that_is_shown_images(loom, served, tmp_path, as_chats):
    colors = {row["image"]: row["label"] for row in pictures.rectangles(60).to_pylist()}

    def answer(call):
        url = call.body["messages"][-1]["content"][-1]["image_url"]["url"]
        return saying(call, json.dumps({"answer": colors[base64.b64decode(url.partition(",")[2])]}))

    served.reset(answer=answer)
    rows, template = loom.spark.createDataFrame(photos()).orderBy("id"), "Colour of {id}: {photo}"
    asked = {"input_columns": "prompt"} if as_chats else {"template": template}
    rows = rows.select("id", sl.prompt(template)) if as_chats else rows
    options = {"choices": ["red", "blue"], "student": pictures.tiny_image_model("vit").as_uri()}
    job = cascade(loom, "endpoint:big", rows, tmp_path / "out", **asked, **options)
    assert job.student.input_columns == ["prompt" if as_chats else "photo"]


def test_an_earlier_student_from_the_store_or_a_folder_is_used_again(loom, served, tmp_path):
    sorter = Sorter(served, tickets(300))
    rows, options = inputs(sorter.rows.values()), {"template": "{text}", "choices": list(LABELS)}
    first = cascade(loom, "endpoint:big", rows, tmp_path / "first", **asking(agreement=0.7)).student
    for name, student in {
        "stored": first,
        "folder": first.download(tmp_path / "files", progress=False).as_uri(),
    }.items():
        again = cascade(loom, "endpoint:big", rows, tmp_path / name, student=student, **options)
        assert again.report().student_is_reused
        assert again.student.predict(["the cat"]) == near(first.predict(["the cat"]))


def test_what_cannot_be_a_student_is_refused(loom, topics, tmp_path):
    def refusal(student):
        with pytest.raises(sl.PlanError) as error:
            cascade(loom, topics, numbered(topic_rows(6), 6), tmp_path / "out", student=student)
        return str(error.value)

    assert "no weights here" in refusal(loom.endpoint("vectors"))
    assert "reads images" in refusal(pictures.tiny_image_model("vit").as_uri())
    folder = student_folder(tiny_encoder(), ["text"])
    (folder / "sparkloom_task.json").unlink()
    assert "its classes are unknown" in refusal(folder.as_uri())
