"""How a cascade's report, plot and progress are shown, from the messages that a server sends."""

import io
import json
from contextlib import redirect_stderr

import pytest

import sparkloom as sl
from sparkloom.display import notebook, trade_off_plot
from sparkloom.display.progress import JobProgress
from sparkloom_protos.v1.jobs_pb2 import JobInfo

CURVE = [(1, 1, 1), (0.5, 0.995, 0.989), (0.25, 0.97, 0.9569), (0.1, 0.91, 0.88)]


def a_class(label, agreement=0.99, **more):
    known = {} if agreement is None else {"agreement": agreement, "at_least": agreement - 0.05}
    return {"label": json.dumps(label), "large_rows": 10, "student_rows": 30} | known | more


def job(status="succeeded", **changes):
    cascade = {
        **{"agreement": 0.95, "confidence": 0.95, "rows": 10_000, "student": "sorted-student:2"},
        **{"teaching_rows": 600, "sampled_rows": 400, "deferred_rows": 1500, "spared_rows": 7500},
        **{"certified": 0.9569, "estimated": 0.97},
        "classes": [a_class("billing"), a_class("unseen", None), a_class("fraud", 0.8)],
        "curve": [dict(zip(("calls", "estimated", "certified"), point, strict=True)) for point in CURVE],
    }
    return JobInfo(name="sorted", status=status, output="sorted", cascade=cascade | changes)


def uncertified(status="running", **changes):
    unset = dict.fromkeys(("spared_rows", "certified", "estimated", "classes", "curve", "student"))
    return job(status, **unset | {"sampled_rows": 0, "deferred_rows": 0} | changes)


def test_the_report_tells_the_calls_the_bound_and_the_worst_class_first():
    assert repr(sl.CascadeReport(job())) == (
        "Spared 7,500 of 10,000 calls (75.0%).\n"
        "Agreement is at least 95.6% with 95% confidence, and about 97.0% by estimate.\n"
        "This is agreement with the large model, not accuracy.\n"
        "\n"
        "calls to teach the student    600\n"
        "calls to test it on a sample  400\n"
        "calls that it deferred        1,500\n"
        "student                       sorted-student:2\n"
        "\n"
        "class    by large model  by student  agreement  likely above\n"
        "fraud    10              30          80.0%      75.0%\n"
        "billing  10              30          99.0%      94.0%\n"
        "unseen   10              30\n"
        "\n"
        "A class's agreement is an estimate, and not a promise."
    )


@pytest.mark.parametrize(
    ("asked", "certified", "shown"),
    [(0.95, 0.95999, "95.9%"), (0.57, 0.57, "57.0%"), (0.9995, 0.999599, "99.95%"), (0.9, 0.999999, "99.9%")],
)
def test_a_bound_is_rounded_down_but_not_below_the_promise(asked, certified, shown):
    text = repr(sl.CascadeReport(job(agreement=asked, certified=certified, confidence=0.9999)))
    assert f"at least {shown} with 99.99% confidence" in text


def test_many_classes_are_cut_short_but_a_promised_one_stays():
    classes = [a_class(number, 1 - number / 100) for number in range(1, 77)]
    report = sl.CascadeReport(job(classes=[a_class(0, 1.0, promised=0.995), *classes]))
    *_, table, remarks = repr(report).split("\n\n")
    header, *rows = table.splitlines()
    assert [row.split()[0] for row in rows] == [*map(str, range(76, 66, -1)), "0"]
    assert header.endswith("promised") and rows[-1].endswith("99.5%") and len(rows[0].split()) == 5
    assert "66 more" in remarks and "unless its recall is promised" in remarks
    assert [each["label"] for each in report.classes] == list(range(76, -1, -1))


def test_the_values_are_plain_and_what_is_unknown_is_none():
    values = sl.CascadeReport(job(classes=[a_class(True, None)])).to_dict()
    assert json.loads(json.dumps(values)) == values
    assert (values["calls"], values["certified"], values["curve"][2]["calls"]) == (2500, 0.9569, 0.25)
    assert values["classes"][0]["label"] is True and values["classes"][0]["agreement"] is None
    early = sl.CascadeReport(uncertified())
    assert (early.calls, early.spared_rows, early.certified, early.student) == (600, None, None, None)


@pytest.mark.parametrize(
    ("info", "start"),
    [
        (uncertified(), "The student is not certified yet, after 600 calls for 10,000 rows."),
        (job("failed"), "The job has not finished. It can spare 7,500"),
        (job(spared_rows=0, certified=1), "No call was spared"),
        (uncertified("succeeded"), "No call was spared"),
        (uncertified("succeeded", rows=0, teaching_rows=0), "There were no rows to score."),
    ],
)
def test_a_report_claims_no_more_than_has_happened(info, start):
    report = sl.CascadeReport(info)
    assert repr(report).startswith(start) and start in report._repr_html_()


def test_a_class_stays_text():
    report = sl.CascadeReport(job(classes=[a_class("<img src=x>\x1b[2J\n$a$"), a_class("x" * 5000)]))
    assert all(line.isprintable() and len(line) < 110 for line in repr(report).split("\n"))
    assert r"<img src=x>\x1b[2J\n$a$" in repr(report)
    page = notebook.job_html(job(), report._repr_html_())
    assert "<img" not in page and "&lt;img src=x&gt;" in page and "mathjax_ignore" in page


def test_the_plot_has_the_curves_the_promise_and_the_jobs_own_point():
    figure = trade_off_plot.plot(r"$\wrong$", sl.CascadeReport(job()).to_dict())
    figure.savefig(io.BytesIO())
    lines = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert lines == {
        "estimate": [[calls, estimate] for calls, estimate, _ in CURVE],
        "bound, with 95% confidence": [[calls, bound] for calls, _, bound in CURVE],
        "asked for": [[0, 0.95], [1, 0.95]],
        "this job": [[0.25, 0.9569]],
    }


def test_the_bar_counts_predictions_and_then_starts_again_with_rows():
    steps = [(uncertified(), 100, 200), (uncertified(), 700, 900), (job("running"), 950, 2500)]
    steps += [(job("running"), 0, 10_000), (job(), 10_000, 10_000)]
    seen = []
    with redirect_stderr(io.StringIO()), JobProgress("sorted", shown=True) as display:
        for info, info.step, info.total_steps in steps:
            display.show(info)
            seen.append((display._bar.initial, display._bar.n, display._bar.total, display._bar.unit))
    assert seen[:2] == [(100, 100, 200, "prediction"), (100, 700, 900, "prediction")]
    assert seen[3:] == [(0, 0, 10_000, "row"), (0, 10_000, 10_000, "row")]
