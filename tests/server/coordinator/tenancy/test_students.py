"""What a tenant's cascade may build its student on."""

import json
import uuid

import pytest

import sparkloom as sl
from sparkloom_server.store.layout import owner_folder
from tests.server.tasks.students import student_folder
from tests.topics import tiny_classifier, tiny_encoder, topic_rows

pytestmark = pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")


def score(loom, **options):
    rows = [{"id": number, "text": row["text"]} for number, row in enumerate(topic_rows(6))]
    to = tiny_encoder().parent / uuid.uuid4().hex
    return loom.score(tiny_classifier().as_uri(), rows, to=to, key="id", agreement=0.9, **options)


def test_a_shared_student_is_copied_once_and_outlasts_its_share(office):
    folder = student_folder(tiny_encoder(), ["text"], embedding={"normalize": False})
    student = office["ada"].upload(folder, name="pupil", progress=False)
    borrower = office["tutor"]
    with pytest.raises(sl.NotFoundError):
        score(borrower, student=student)
    student.share("tutor")
    jobs = [score(borrower, student=each) for each in (student, student, tiny_encoder().as_uri())]
    student.unshare("tutor")
    for job in jobs:
        job.wait(timeout=300, progress=False)
    records = [
        each.read_text() for each in (office.server.store / owner_folder("tutor")).glob("models/*.json")
    ]
    assert sum("embedding" in json.loads(record)["model_spec"]["task"] for record in records) == 1
    assert not any(owner_folder("ada") in record for record in records)


def test_without_the_default_model_the_error_names_the_option(office):
    with pytest.raises(
        sl.NotFoundError, match=r"cannot get sentence-transformers/all-MiniLM.* Pass student="
    ):
        score(office["tutor"])
