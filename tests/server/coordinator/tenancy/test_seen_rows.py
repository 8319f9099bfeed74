"""What a model remembers of its rows is its owner's alone."""

import pytest

import sparkloom as sl
from tests.topics import tiny_encoder, topic_rows


def test_a_shared_model_does_not_tell_which_rows_it_was_trained_on(office):
    ada, bob, options = office["ada"], office["bob"], {"task": sl.TextClassification(), "max_steps": 1}
    private, others = topic_rows(3), [{**row, "text": f"{row['text']} too"} for row in topic_rows(3)]
    model = ada.train(tiny_encoder().as_uri(), private, name="private", **options).wait(progress=False)
    model.share("bob")
    told = []
    for loom, base in ((ada, model), (bob, bob.model("ada/private"))):
        job = loom.train(base, others, validation=private, **options)
        job.wait(timeout=300, progress=False).delete()
        told.append("validation rows have the same input" in str(job.info()))
        job.delete()
    model.delete()
    assert told == [True, False]


def test_mistakes_tells_only_the_owner_which_rows_those_are(office, tmp_path):
    ada, bob, rows = office["ada"], office["bob"], topic_rows(3)
    job = ada.train(tiny_encoder().as_uri(), rows, task=sl.TextClassification(), name="judge", max_steps=1)
    model = job.wait(timeout=300, progress=False)
    model.share("bob")
    with pytest.warns(sl.EvaluationWarning, match="was trained on 3 of the 3 rows"):
        assert {row.trained_on for row in model.mistakes(rows).collect()} == {True}
    for shared in (bob.model("ada/judge"), office["boss"].model("ada/judge")):
        with pytest.warns(sl.EvaluationWarning, match="not known to you"):
            assert {row.trained_on for row in shared.mistakes(rows).collect()} == {None}
    copy = bob.upload(bob.model("ada/judge").download(tmp_path, progress=False), name="copied-judge")
    assert {row.trained_on for row in copy.mistakes(rows).collect()} == {None}
    for each in (copy, model, job):
        each.delete()
