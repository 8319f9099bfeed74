"""The pages about jobs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, get_args

from flask import Blueprint, flash, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from sparkloom.cascade_report import CascadeReport
from sparkloom.display import summaries, tracking
from sparkloom.display.summaries import short_commit
from sparkloom.display.text import flattened
from sparkloom.job import Status
from sparkloom.options.messages import as_dict, build
from sparkloom.ui.charts import Chart, line_chart
from sparkloom.ui.visits import act, ask, given, is_mine, job_url, me, page
from sparkloom_protos.errors import PlanError, SparkloomError, UnreachableError
from sparkloom_protos.v1.jobs_pb2 import JobInfo, JobRef, Round

pages = Blueprint("jobs", __name__)

Curves = dict[str, dict[int, float]]

_PAGE, _QUEUED_SHOWN, _ROUNDS_SHOWN, _MOST_COMPARED = 50, 10, 50, 6
_KINDS = {"train": "Training", "score": "Scoring", "cascade": "Cascade"}
_TITLES = {"train/learning_rate": "learning rate", "train/examples_per_second": "examples a second"}


@pages.get("/jobs")
@pages.get("/admin/jobs", endpoint="of_all", defaults={"all_tenants": True})
def listing(all_tenants: bool = False) -> str:
    status, whose = given("status"), {"all_tenants": all_tenants, "owner": given("owner")}
    filters = {"status": [status] if status else [], "kind": given("kind"), "search": given("search")}
    return render_template(
        "jobs.html",
        found=ask(jobs={**whose, **filters, "page": page(_PAGE)}).jobs,
        queue=ask(jobs={**whose, "queue": True, "page": {"size": _QUEUED_SHOWN}}).jobs,
        is_filtered=any([*filters.values(), whose["owner"]]),
        all_tenants=all_tenants,
        statuses=get_args(Status),
        kinds=_KINDS,
    )


@pages.get("/jobs/<job_id>")
def overview(job_id: str) -> str:
    job = _job(job_id)
    rounds = _rounds(job)
    curves = _curves(rounds)
    losses = {"training": curves.pop("train/loss", {}), "validation": curves.pop("eval/loss", {})}
    charts = [line_chart("loss", "step", losses)] if rounds else []
    for name in _in_order(curves):
        charts.append(line_chart(_title(name), "step", {"training": {}, _side(name): curves[name]}))
    return render_template(
        "job.html",
        job=job,
        charts=charts,
        rounds=[summaries.round_row(as_dict(each)) for each in rounds[: -_ROUNDS_SHOWN - 1 : -1]],
        settings=_settings(job),
        report=CascadeReport(job) if job.HasField("cascade") else None,
        kinds=_KINDS,
    )


@pages.get("/jobs/<job_id>/examples")
def examples(job_id: str) -> str:
    job = _job(job_id)
    found = ask(examples=_reference(job)).examples.examples if is_mine(job.owner) else []
    return render_template("job_examples.html", job=job, examples=found)


@pages.get("/jobs/<job_id>/logs")
def logs(job_id: str) -> str:
    job = _job(job_id)
    return render_template("job_logs.html", job=job, lines=ask(log={"job": _reference(job)}).log.lines)


@pages.route("/jobs/<job_id>/cancel", methods=["GET", "POST"])
def cancel(job_id: str) -> ResponseReturnValue:
    job = _job(job_id)
    if request.method != "POST":
        return render_template("job_cancel.html", job=job)
    act(cancel_job=_reference(job))
    flash("The job had already ended." if job.HasField("finished_at") else "The job was told to stop.")
    return redirect(job_url(job), 303)


@pages.route("/jobs/<job_id>/resume", methods=["GET", "POST"])
def resume(job_id: str) -> ResponseReturnValue:
    job = _job(job_id)
    if request.method != "POST":
        return render_template("job_resume.html", job=job, refusal=None)
    try:
        limits = {"token_budget": _number("token_budget", int), "max_failed": _number("max_failed", float)}
        act(resume_job=build(JobRef, _reference(job) | limits, owner="resume"))
    except UnreachableError:
        raise
    except SparkloomError as error:
        return render_template("job_resume.html", job=job, refusal=error), 400
    flash("The job was resumed.")
    return redirect(job_url(job), 303)


@pages.get("/compare")
def compare() -> ResponseReturnValue:
    chosen = list(dict.fromkeys(request.args.getlist("job")))
    if not 2 <= len(chosen) <= _MOST_COMPARED:
        raise PlanError(f"Tick from 2 to {_MOST_COMPARED} jobs to compare, not {len(chosen)}.")
    split = (each.rpartition("/") for each in chosen)
    references = ({"id": job_id, "owner": owner if slash else None} for owner, slash, job_id in split)
    jobs = [ask(job=reference).job for reference in references]
    curves = {
        f"{job.name} {job.id[:8]} {job.owner if me().admin else ''}".strip(): _curves(_rounds(job))
        for job in jobs
    }
    names = _in_order(name for of_job in curves.values() for name in of_job)
    return render_template(
        "jobs_compared.html",
        jobs=jobs,
        charts=[_side_by_side(name, curves) for name in names],
        metrics=_columns([dict(job.model.metrics) for job in jobs]),
        settings=_columns([{"base model": short_commit(job.base_model), **_settings(job)} for job in jobs]),
    )


@pages.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for(".listing"))


def _job(job_id: str) -> JobInfo:
    return ask(job={"id": job_id, "owner": request.args.get("owner")}).job


def _reference(job: JobInfo) -> dict[str, Any]:
    return {"id": job.id, "owner": job.owner}


def _rounds(job: JobInfo) -> Sequence[Round]:
    return ask(history=_reference(job)).history.rounds if job.kind == "train" else []


def _curves(rounds: Sequence[Round]) -> Curves:
    curves = tracking.series(list(map(as_dict, rounds)))
    curves.pop("train/epoch", None)
    return curves


def _in_order(names: Iterable[str]) -> list[str]:
    """The losses, then the metrics, then how the training went."""
    return sorted(set(names), key=lambda name: (name != "train/loss", name != "eval/loss", name))


def _title(name: str) -> str:
    return _TITLES.get(name) or name.partition("/")[2]


def _side(name: str) -> str:
    return "validation" if name.startswith("eval/") else "training"


def _side_by_side(name: str, curves: dict[str, Curves]) -> Chart:
    title = _TITLES.get(name) or f"{_side(name)} {_title(name)}"
    return line_chart(title, "step", {job: of_job.get(name, {}) for job, of_job in curves.items()})


def _settings(job: JobInfo) -> dict[str, Any]:
    return flattened(summaries.settings_of(job.settings)) if job.HasField("settings") else {}


def _columns(of_jobs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [each.get(name) for each in of_jobs] for name in sorted(set().union(*of_jobs))}


def _number(name: str, kind: type[float]) -> float | None:
    text = request.form.get(name, "").strip()
    try:
        return kind(text) if text else None
    except ValueError:
        raise PlanError(f"{name} must be a {'whole ' * (kind is int)}number, not {text!r}.") from None
