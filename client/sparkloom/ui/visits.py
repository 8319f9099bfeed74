"""What every page needs: the server's answers, who is looking, and links to other pages."""

from __future__ import annotations

import uuid
from typing import Any

from flask import current_app, g, request, url_for

from sparkloom.loom import Loom
from sparkloom.options.messages import build
from sparkloom_protos.v1.jobs_pb2 import JobInfo
from sparkloom_protos.v1.models_pb2 import ModelInfo
from sparkloom_protos.v1.service_pb2 import Query, Reply, ServerInfo

# After this, a page says that the server does not answer.
_ANSWER_SECONDS = 15
_FILTERS = ("status", "kind", "search", "owner", "days", "shared", "result")


def loom() -> Loom:
    return current_app.config["LOOM"]


def ask(**kind: Any) -> Reply:
    """Takes a Query's field as plain values, which may come from the address."""
    [(name, values)] = kind.items()
    message = type(getattr(Query(), name))
    return loom()._link.query(_ANSWER_SECONDS, **{name: build(message, values, owner="this page")})


def act(**kind: Any) -> Reply:
    """A form holds its command's id, so that it acts once however often it is sent."""
    return loom()._link.command(request.form["command"], **kind)


def identify() -> None:
    if g.get("signed_in"):
        current_app.config["ME"] = ask(server={}).server


def me() -> ServerInfo:
    """As the server last said, so that a page keeps its frame while the server is away."""
    return current_app.config.get("ME") or ServerInfo()


def given(name: str) -> str | None:
    """A filter in the address. An empty one is none."""
    return request.args.get(name, "").strip() or None


def page(size: int) -> dict[str, Any]:
    return {"size": size, "token": given("page")}


def version_of(name: str, version: int | None) -> ModelInfo:
    """Of the owner in the address. By default the latest."""
    return ask(model={"name": name, "version": version, "owner": request.args.get("owner")}).model


def is_mine(owner: str) -> bool:
    return owner == me().tenant


def may_change(owner: str, *, on_call: bool = False) -> bool:
    """Which buttons to show. The server decides. An admin who is `on_call` may stop or undo anyone's work."""
    return me().role != "reader" and (is_mine(owner) or (on_call and me().admin))


def job_url(job: JobInfo, view: str = "overview") -> str:
    return url_for(f"jobs.{view}", job_id=job.id, owner=foreign(job.owner))


def model_url(model: ModelInfo, view: str = "models.version", **values: Any) -> str:
    return url_for(view, name=model.name, version=model.version, owner=foreign(model.owner), **values)


def family_url(name: str, owner: str) -> str:
    return url_for("models.family", name=name, owner=foreign(owner))


def foreign(owner: str) -> str | None:
    return None if is_mine(owner) else owner


def here(**changes: Any) -> str:
    """This page with other filters. Those start again at the first page."""
    kept = {name: value for name, value in request.args.items() if name in _FILTERS}
    return url_for(str(request.endpoint), **{**kept, **(request.view_args or {}), **changes})


HELPERS = {
    each.__name__: each for each in (me, is_mine, may_change, job_url, model_url, family_url, foreign, here)
} | {"server_address": lambda: loom()._link.address, "command_id": lambda: uuid.uuid4().hex}
