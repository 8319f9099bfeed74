"""A cascade's handle, through the server."""

import threading

import pytest

import sparkloom as sl
from tests.server.coordinator.cascade.sorting import Sorter, asking, inputs, tickets


def test_the_handle_follows_a_cascade_from_its_start_to_its_student(loom, served, tmp_path, capsys):
    Sorter(served, rows := tickets(600, noise=0))
    answer, go = served.answer, threading.Event()
    served.answer = lambda call: go.wait(120) and answer(call)
    job = loom.score("endpoint:big", inputs(rows), to=tmp_path / "handled", key="id", **asking())
    try:
        assert (job.report().rows, job.report().certified) == (600, None)
        assert "not certified yet" in job._repr_html_() and "agreement=0.9" in repr(job)
        with pytest.raises(sl.NotFoundError, match="no student yet"):
            _ = job.student
        with pytest.raises(sl.NotFoundError, match="nothing to plot"):
            job.plot()
    finally:
        go.set()
    output = job.wait(timeout=300)
    report = job.report()
    assert (
        capsys.readouterr().err.splitlines()[-1].startswith(f"sparkloom: Spared {report.spared_rows} of 600")
    )
    assert output.where(f"prediction.model = '{report.student}'").count() == report.spared_rows
    assert (job.student.name, job.student.job_id) == ("handled-student", job.id)
    assert job.info()["cascade"] == report.to_dict() and report.calls == len(served.calls)
    assert job.plot().axes[0].lines[-1].get_xydata()[0] == pytest.approx(
        [report.calls / 600, report.certified]
    )
    for attached in (loom.job(job.id[:12]), loom.jobs()[0]):
        assert isinstance(attached, sl.CascadeJob) and attached.id == job.id
    attached.wait(progress=False)
    assert not capsys.readouterr().err

    again = asking(student="handled-student")
    job = loom.score("endpoint:big", inputs(rows), to=tmp_path / "again", key="id", **again)
    job.wait(timeout=300, progress=False)
    assert job.report().student_is_reused and job.student.name == "handled-student"


def test_a_student_is_named_as_the_model_is_but_is_not_imported(loom, topics):
    assert loom._source("org/small").hub.id == "org/small"
    assert loom._source("file:///models/small").folder_uri == "file:///models/small"
    assert loom._source(f"topics:{topics.version}") == loom._source(topics)
    assert loom._source(topics).HasField("stored")
    with pytest.raises(sl.NotFoundError, match="no model named 'small'"):
        loom._source("small")
