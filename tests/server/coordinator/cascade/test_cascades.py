"""Whole jobs. Each is checked against what the large model would have said, and against its calls."""

from collections import Counter

import pyarrow.compute as pc
import pytest

import sparkloom as sl
from sparkloom_server.cascade.learning import POOL_ROWS
from tests.server.coordinator.cascade.sorting import Sorter, asking, inputs, tickets
from tests.server.coordinator.scoring.outputs import ended
from tests.topics import LABELS


def by_student(output):
    return [row for row in output if "student" in row["prediction"]["model"]]


def test_the_promise_is_kept_and_each_call_is_counted(folder, served):
    rows = sorted(tickets(1500), key=lambda row: row["answer"])
    large = Sorter(served, rows)
    job = ended(folder.submit(inputs(rows), **asking()))
    output, report = folder.rows(), job.report()
    spared = by_student(output)
    assert [row["id"] for row in output] == list(range(1500))
    assert large.agreement(output) >= report.certified >= 0.9
    assert len(spared) == report.spared_rows > 1000
    assert {row["prediction"]["model"] for row in spared} == {report.student}
    theirs = [row for row in output if row not in spared]
    assert large.asked == Counter(large.rows[row["id"]]["text"] for row in theirs)
    assert large.agreement(theirs) == 1
    assert report.teaching_rows + report.sampled_rows + report.deferred_rows == len(served.calls)
    assert job.info()["counts"]["prompt_tokens"] == sum(len(text.split()) for text in served.texts)
    counted = {each["label"]: each["large_rows"] + each["student_rows"] for each in report.classes}
    assert counted == Counter(row["prediction"]["text"] for row in output)
    assert served.most_in_flight <= 8


def test_a_table_larger_than_the_pool_gets_a_classifiers_own_type_and_answers(folder, loom, topics):
    """The rows are sorted, so the first so many would show nothing of the last topic."""
    count = POOL_ROWS + 5000
    words = "CASE WHEN id < 30000 THEN 'cat' WHEN id < 50000 THEN 'ada' ELSE 'rome' END"
    rows = loom.spark.range(count).selectExpr("id", f"concat({words}, repeat(' the', id % 7)) AS text")
    options = {"agreement": 0.99, "seed": 0, "student": asking()["student"], "all_scores": True}
    report = ended(folder.submit(rows, topics, **options)).report()
    ours = folder.read().sort_by("id")["prediction"].combine_chunks()
    theirs = topics.transform(rows, all_scores=True, details=True).toArrow().sort_by("id")["prediction"]
    assert loom.spark.read.parquet(str(folder.path)).schema["prediction"].dataType.simpleString() == (
        topics.transform(rows, all_scores=True, details=True).schema["prediction"].dataType.simpleString()
    )
    same = pc.equal(ours.field("label"), pc.struct_field(theirs, "label"))
    assert pc.mean(same).as_py() >= report.certified >= 0.99
    spared = ours.filter(pc.equal(ours.field("model"), report.student))
    assert len(spared) == report.spared_rows > 0.9 * count
    for row in spared[:: len(spared) // 20].to_pylist():
        assert [each["label"] for each in row["scores"]] == list(LABELS)
        assert max(row["scores"], key=lambda each: each["score"]) == {
            key: row[key] for key in ("label", "score")
        }


def test_a_useless_student_answers_nothing_and_costs_no_call(folder, served):
    large = Sorter(served, rows := tickets(600, noise=1))
    job = ended(folder.submit(inputs(rows), **asking()))
    assert large.agreement(folder.rows()) == 1 and not by_student(folder.rows())
    assert len(served.calls) == len(large.asked) == 600
    assert (job.report().certified, job.report().spared_rows) == (1, 0)
    assert "No student could be certified" in job.notes[-1]


def test_a_class_that_the_student_cannot_see_is_reported_or_else_protected(folder, served):
    rows = [row | {"answer": "fraud"} if row["id"] % 25 == 0 else row for row in tickets(1500, noise=0)]
    Sorter(served, rows)
    options = asking(choices=[*LABELS, "fraud"], overwrite=True)

    def fraud(**more):
        report = ended(folder.submit(inputs(rows), **options, **more)).report()
        found = sum(row["prediction"]["text"] == "fraud" for row in folder.rows()) / 60
        return found, next(each for each in report.classes if each["label"] == "fraud")

    with pytest.warns(sl.ScoringWarning, match="'fraud'.*ask for its recall"):
        found, told = fraud()
    assert told["at_least"] <= found < 0.7 and told["agreement"] < 0.7
    found, told = fraud(recall={"fraud": 0.8})
    assert found >= told["promised"] == 0.8


def test_later_nights_use_the_student_again_and_drift_costs_only_calls(table, served):
    large, nights = Sorter(served, []), []
    turned = dict(zip(LABELS, [*LABELS[1:], LABELS[0]], strict=True))
    usual = [tickets(900, first=first) for first in (0, 900, 1800, 2700)]
    drifted = [[row | {"answer": turned[row["answer"]]} for row in rows] for rows in usual[2:]]
    for rows in (*usual[:2], drifted[0], [], drifted[1]):
        large.add(rows)
        nights.append(table.add(inputs(large.rows.values()), **asking()).report())
        new = table.rows()[-len(rows) :]
        assert not rows or large.agreement(new) >= nights[-1].certified >= 0.9
    first, second, surprised, quiet, relearned = nights
    assert table.ids() == list(range(3600)) and set(large.asked.values()) == {1}
    assert [night.student for night in nights] == [f"{table.name}-student:{n}" for n in (1, 1, 1, 1, 2)]
    assert (first.student_is_reused, second.student_is_reused, second.teaching_rows) == (False, True, 0)
    assert min(night.spared_rows for night in (first, second, relearned)) > 450
    assert (surprised.spared_rows, quiet.rows, quiet.spared_rows) == (0, 0, 0)


def test_failed_rows_earn_no_mistakes_and_go_to_the_large_model_again(folder, served):
    rows = tickets(900, noise=0.2)
    refused = [row | {"answer": None} for row in tickets(20, first=900)]
    nulls = [{"id": number, "text": None} for number in range(1000, 2500)]
    large = Sorter(served, [*rows, *refused])
    job = folder.add([*inputs([*rows, *refused]), *nulls], **asking())
    failed = {row.id for row in job.failed_rows().collect()}
    assert large.agreement(folder.rows()) >= job.report().certified >= 0.9
    assert sorted([*folder.ids(), *failed]) == [*range(920), *range(1000, 2500)]
    assert by_student(folder.rows()) and (again := failed - {row["id"] for row in nulls})

    large = Sorter(served, [row | {"answer": LABELS[0]} for row in refused])
    folder.add(inputs(refused), **asking())
    assert set(large.asked) == {large.rows[number]["text"] for number in again}


def test_a_job_stops_at_its_budget_shows_nothing_and_goes_on_without_asking_again(folder, served):
    large = Sorter(served, rows := tickets(600, noise=0.3))
    job = folder.submit(inputs(rows), **asking(token_budget=1200))
    with pytest.raises(sl.BudgetError, match="budget of 1,200"):
        ended(job)
    # An answer is two tokens.
    assert 1200 <= sum(len(text.split()) + 2 for text in served.texts) < 1300
    assert not list(folder.path.glob("*.parquet"))
    ended(job.resume(token_budget=10**6))
    assert len(folder.ids()) == 600 and set(large.asked.values()) == {1}


def test_too_many_failures_stop_it_early_and_a_job_that_got_nothing_tries_again(folder, served):
    rows = tickets(300)
    large = Sorter(served, [row | {"answer": None} for row in rows])
    job = folder.submit(inputs(rows), **asking(max_failed=3))
    with pytest.raises(sl.TooManyFailedError, match="Filtered"):
        ended(job)
    assert len(large.asked) < 200
    with pytest.raises(sl.DataError, match=r"None of the 300 row.*Filtered"):
        ended(job.resume(max_failed=300))
    large = Sorter(served, rows)
    ended(job.resume())
    assert len(folder.ids()) == 300 and large.agreement(folder.rows()) >= 0.9


@pytest.mark.parametrize("count", [0, 1, 9])
def test_a_table_too_small_for_one_mistake_is_left_to_the_large_model(folder, served, loom, count):
    large = Sorter(served, rows := tickets(count))
    ended(folder.submit(loom.spark.createDataFrame(inputs(rows), "id long, text string"), **asking()))
    assert [row["prediction"]["text"] for row in folder.rows()] == [row["answer"] for row in rows]
    assert len(large.asked) == len(served.calls) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": None}, "gives each row one class"),
        ({"choices": ["yes"]}, "two or more classes"),
        ({"recall": {"animal": 0.9}}, "'animal', which is none of the classes.*animals"),
        ({"recall": {"animals": 0.9, " Animals": 0.8}}, "names a class twice"),
        ({"student": "endpoint:big"}, "has no weights here"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_before_anything_is_made(table, served, loom, options, message):
    with pytest.raises(sl.PlanError, match=message):
        table.submit(inputs(tickets(5)), **asking(**options))
    assert not served.calls and not loom.spark.catalog.tableExists(table.name)
