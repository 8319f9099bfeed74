"""The pages about what was used, and an admin's page about the cluster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from flask import Blueprint, render_template, request

from sparkloom.display.text import duration
from sparkloom.ui.charts import Chart, bar_chart
from sparkloom.ui.visits import ask, page
from sparkloom_protos.v1.usage_pb2 import Usage

pages = Blueprint("usage", __name__)

_PERIODS = (7, 30, 90, 365)
_PAGE, _QUEUED_SHOWN, _MODELS_SHOWN = 25, 20, 25


@pages.get("/usage")
@pages.get("/admin/usage", endpoint="of_all", defaults={"all_tenants": True})
def over_time(all_tenants: bool = False) -> str:
    days = request.args.get("days", _PERIODS[1], int)
    found = ask(usage={"all_tenants": all_tenants, "days": days, "page": page(_PAGE)}).usage
    tenants = [each for each in found.usage if not each.job]
    predictions = [(tenant.tenant, each) for tenant in tenants for each in tenant.predictions]
    return render_template(
        "usage.html",
        all_tenants=all_tenants,
        days=days,
        periods=_PERIODS,
        tenants=tenants,
        jobs=[each for each in found.usage if each.job],
        page=found.page,
        predictions=sorted(predictions, key=lambda pair: -pair[1].rows)[:_MODELS_SHOWN],
        more_predictions=max(0, len(predictions) - _MODELS_SHOWN),
        storage=None if all_tenants else ask(storage={}).storage,
        charts=[
            _slot_chart(_by_day(tenants, "slot_seconds")),
            bar_chart("Rows predicted in queries", _by_day(tenants, "predicted_rows")),
            bar_chart("Rows that failed in queries", _by_day(tenants, "failed_rows")),
            bar_chart("Tokens at endpoints", _by_day(tenants, "prompt_tokens", "completion_tokens")),
        ],
    )


@pages.get("/admin")
def cluster() -> str:
    state = ask(cluster={}).cluster
    running = ask(jobs={"all_tenants": True, "status": ["running"], "page": {"size": _QUEUED_SHOWN}}).jobs
    queue = ask(jobs={"all_tenants": True, "queue": True, "page": {"size": _QUEUED_SHOWN}}).jobs
    return render_template("cluster.html", cluster=state, running=running, queue=queue)


def _slot_chart(seconds: dict[str, float]) -> Chart:
    unit, length = ("hours", 3600) if max(seconds.values(), default=0) > 7200 else ("minutes", 60)
    amounts = {day: each / length for day, each in seconds.items()}
    return bar_chart(f"Slot-{unit} of jobs", amounts, lambda amount: duration(amount * length))


def _by_day(tenants: Sequence[Usage], *fields: str) -> dict[str, float]:
    amounts: dict[str, float] = defaultdict(int)
    for tenant in tenants:
        for day in tenant.days:
            amounts[day.day] += sum(getattr(day, field) for field in fields)
    return amounts
