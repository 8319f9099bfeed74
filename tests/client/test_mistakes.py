"""`model.mistakes` through a real server. tests/server/tasks/test_judging.py has each task's arithmetic."""

import gc
import warnings

import datasets
import pytest
import transformers
from pyspark.sql import functions as F

import sparkloom as sl
from tests.comparing import near
from tests.server.tasks.cases import CASES
from tests.server.tasks.text.text_models import causal
from tests.topics import LABELS, tiny_classifier, topic_rows

ADDED = ["suggested_label", "mistake_score", "trained_on"]


def new_rows(count, ending="yes"):
    return [{**row, "text": f"{row['text']} {ending}"} for row in topic_rows(count, seed=5)]


def warned(model, data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sl.EvaluationWarning)
        rows = model.mistakes(data, **options).collect()
    return rows, [str(each.message) for each in caught if each.category is sl.EvaluationWarning]


def test_flipped_labels_come_first_with_the_probabilities_of_transformers(topics, tmp_path):
    rows, flipped = [{"id": number, **row} for number, row in enumerate(new_rows(30))], {4, 11, 27}
    for number in flipped:
        rows[number]["label"] = LABELS[(number + 1) % 3]
    found, said = warned(topics, rows)

    classify = transformers.pipeline(
        "text-classification", topics.download(tmp_path), top_k=None, device="cpu"
    )
    answers = classify([row.text for row in found])
    expected = [
        1 - each["score"]
        for row, answer in zip(found, answers, strict=True)
        for each in answer
        if each["label"] == row.label
    ]
    scores = [row.mistake_score for row in found]
    assert scores == near(expected) and scores == sorted(scores, reverse=True)
    assert [row.suggested_label for row in found] == [answer[0]["label"] for answer in answers]
    assert {row.id for row in found[:3]} == flipped and len(found) == 30
    assert {row.trained_on for row in found} == {False} and not said


def test_it_says_which_rows_the_model_and_its_base_were_trained_on(loom, topics, tmp_path):
    first = topic_rows(240)
    found, said = warned(topics, [*first, *new_rows(6)])
    held_out = {row.text for row in found if not row.trained_on} - {row["text"] for row in new_rows(6)}
    trained = sum(row["text"] not in held_out for row in first)
    assert f"Held out {240 - trained} of 240" in str(loom.job(topics.job_id).info())
    assert len(said) == 1 and f"trained on {trained} of the 246 rows" in said[0]

    # A row is the same under another label, and in other columns.
    later = loom.train(topics, new_rows(6), name="mistaken", max_steps=2).wait(timeout=300, progress=False)
    rows = [{"body": row["text"], "team": "places"} for row in [*first, *new_rows(6), *new_rows(3, "no")]]
    unseen = held_out | {row["text"] for row in new_rows(3, "no")}
    for model in (loom.upload(later.download(tmp_path), name="mistaken-copy"), later):
        found, _ = warned(model, rows, text="body", label="team")
        assert {row.body for row in found if row.trained_on is False} == unseen
        model.delete()


def test_odd_rows_are_kept_and_told_of(topics):
    rows = [("cat yes", None), ("rome yes", "PLACES"), (None, "people"), ("dog yes", "animal")]
    rows += [("ada " * 200, "people"), ("paris yes", "people")]
    found, said = warned(topics, [{"text": text, "label": label} for text, label in rows])
    assert [(row.text, row.label) for row in found[:2] + found[-2:]] == [rows[n] for n in (3, 5, 0, 2)]
    assert [row.mistake_score for row in (found[0], *found[-2:])] == [1, None, None]
    assert {row.label: row.suggested_label for row in found}["PLACES"] == "PLACES"
    expected = [
        "2 of 6 rows were not judged",
        "1 of 6 rows were cut",
        "such as 'animal'. They get the score 1",
    ]
    assert all(part in text for part, text in zip(expected, said, strict=True)) and "'animals'?" in said[2]


def test_a_class_column_is_matched_by_name_and_keeps_its_numbers(topics):
    def judged(*names):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=[*names]))
        data = datasets.Dataset.from_dict({"text": ["cat dog yes", "rome yes"], "label": [1, 2]}, features)
        found, said = warned(topics, data)
        return [(row.label, row.suggested_label) for row in found], said

    assert judged("places", "animals", "people") == ([(2, 0), (1, 1)], [])
    pairs, [said] = judged("a", "b", "c")
    assert pairs == [(1, 0), (2, 2)] and "matched by number" in said


def test_columns_of_any_type_and_name_are_kept(loom):
    frame = loom.spark.sql(
        "SELECT id, map('k', id) AS score, parse_json('[1]') AS `a.b`, INTERVAL 1 YEAR AS error, 7 AS id, "
        "named_struct('body', 'the cat', 'team', id % 3) AS ticket FROM range(0, 5, 1, 2)"
    )
    model = loom.pretrained(tiny_classifier().as_uri())
    found = model.mistakes(frame, text="ticket.body", label="TICKET.team")
    assert found.schema[:-3] == frame.schema and found.columns[-3:] == ADDED
    # It outlives its DataFrame, as any other view does.
    found.select(F.col("score")["k"].alias("k"), "trained_on").createOrReplaceTempView("suspects")
    del found
    gc.collect()
    rows = loom.spark.table("suspects").collect()
    order = [row.k for row in rows]
    assert sorted(order) == [*range(5)] and order.index(3) == order.index(0) + 1
    assert {row.trained_on for row in rows} == {None}


def test_the_model_reads_each_row_once(loom, tmp_path):
    def counting():
        from torch import nn

        def note(module, inputs):
            with (tmp_path / "read").open("a") as file:
                file.write("." * len(inputs[0]))

        module = nn.Linear(2, 2)
        module.register_forward_pre_hook(note)
        return module

    task = sl.CustomTask(model_fn=counting, loss="cross_entropy", features="point", label="above")
    rows = CASES["custom-task"].rows(40, 0)
    model = loom.train(None, rows[:8], task=task, max_steps=1).wait(timeout=300, progress=False)
    (tmp_path / "read").unlink()
    with pytest.warns(sl.EvaluationWarning, match="trained on 8 of the 40 rows"):
        found = model.mistakes(rows)
    assert len(found.collect()) == 40 and found.where("mistake_score >= 0 AND trained_on").count() == 8
    assert len((tmp_path / "read").read_text()) == 40
    model.delete()


def test_an_empty_table_and_refusals(loom, topics):
    empty = topics.mistakes(loom.spark.sql("SELECT 'a' AS text, 'b' AS label LIMIT 0"))
    assert empty.collect() == [] and empty.columns == ["text", "label", *ADDED]
    row, stream = {"text": "cat", "label": "animals"}, loom.spark.readStream.format("rate").load()
    for model, data, options, message in [
        (topics, [{**row, "Trained_On": 1}], {}, "has a column 'Trained_On' already"),
        (topics, stream, {}, "inside foreachBatch"),
        (topics, [row], {"label": "topic"}, "no column 'topic'"),
        (topics, [row], {"image": "text"}, "no option 'image' for this model"),
        (topics, [row], {"lable": "label"}, "Did you mean 'label'"),
        (topics, [{**row, "label": ["animals"]}], {}, "does not suit"),
        (topics, [{**row, "label": None}], {}, "None of the 1 rows could be judged"),
        (loom.pretrained(causal().as_uri()), [row], {}, "CausalLM model cannot judge labels"),
    ]:
        with pytest.raises(sl.SparkloomError, match=message):
            model.mistakes(data, **options)
