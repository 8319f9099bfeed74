"""The pages about models."""

from __future__ import annotations

import json
from collections.abc import Iterator

from flask import Blueprint, render_template

from sparkloom.comparison import Comparison
from sparkloom.evaluation import Evaluation
from sparkloom.model import Model
from sparkloom.options.messages import as_dict
from sparkloom.ui import trying
from sparkloom.ui.aliases import histories
from sparkloom.ui.charts import line_chart
from sparkloom.ui.visits import ask, foreign, given, is_mine, loom, page, version_of
from sparkloom_protos.errors import NotFoundError
from sparkloom_protos.v1.models_pb2 import ModelInfo

pages = Blueprint("models", __name__)

_PAGE, _MOST_ANCESTORS, _CHILDREN_SHOWN, _METRICS_SHOWN = 50, 8, 20, 3


@pages.get("/models")
def listing() -> str:
    wanted = {"all_tenants": bool(given("shared")), "search": given("search"), "latest": True}
    return render_template("models.html", found=ask(models={**wanted, "page": page(_PAGE)}).models)


@pages.get("/models/<name>")
def family(name: str) -> str:
    latest = version_of(name, None)
    owner = foreign(latest.owner)
    named = {"name": name, "owner": owner, "all_tenants": owner is not None}
    found = ask(models={**named, "newest_first": True, "page": page(_PAGE)}).models
    names = {metric for each in found.models for metric in each.metrics}
    metrics = sorted(names, key=lambda metric: (metric == "loss", metric))[:_METRICS_SHOWN]
    curves = {
        metric: {each.version: each.metrics[metric] for each in found.models[::-1] if metric in each.metrics}
        for metric in metrics
    }
    return render_template(
        "family.html",
        latest=latest,
        found=found,
        family=ask(models={**named, "latest": True}).models.families[0],
        histories=histories(latest),
        metrics=metrics,
        charts=[
            line_chart(m, "version", {"training": {}, "validation": c})
            for m, c in curves.items()
            if len(c) > 1
        ],
    )


@pages.get("/models/<name>/<int:version>")
def version(name: str, version: int) -> str:
    info = version_of(name, version)
    model = Model(loom()._link, info)
    results = _results(info) if is_mine(info.owner) else {}
    parent = {"id": info.id, "owner": foreign(info.owner)}
    wanted = {"parent": parent, "all_tenants": not is_mine(info.owner), "page": {"size": _CHILDREN_SHOWN}}
    return render_template(
        "version.html",
        model=info,
        labels=model.labels,
        provenance=json.loads(info.provenance or "{}"),
        ancestors=list(_ancestors(info))[::-1],
        children=ask(models=wanted).models,
        results=results,
        chosen=given("result") if given("result") in results else next(iter(results), None),
        fields=trying.fields_of(model),
    )


def _results(model: ModelInfo) -> dict[str, Evaluation | Comparison]:
    """By their times, since a place in the list would stand for another result once a new one comes."""
    found: dict[str, Evaluation | Comparison] = {}
    for each in ask(results={"id": model.id}).results.results:
        if each.HasField("comparison"):
            found[str(each.comparison.origin.at)] = Comparison(each.comparison)
        else:
            found[str(each.evaluation.origin.at)] = Evaluation(each.evaluation)
    return found


def _ancestors(model: ModelInfo) -> Iterator[ModelInfo]:
    for _ in range(_MOST_ANCESTORS):
        if not model.HasField("parent"):
            return
        try:
            model = ask(model=as_dict(model.parent)).model
        except NotFoundError:  # It was deleted this moment.
            return
        yield model
