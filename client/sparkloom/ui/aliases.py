"""Promoting a version and rolling an alias back, each after a page that says what will change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flask import Blueprint, flash, redirect, render_template, request
from flask.typing import ResponseReturnValue

from sparkloom.model import Model
from sparkloom.options.messages import build
from sparkloom.ui.visits import act, ask, family_url, foreign, given, is_mine, loom, me, version_of
from sparkloom_protos.errors import BusyError, NotFoundError, SparkloomError, UnreachableError
from sparkloom_protos.v1.models_pb2 import ModelInfo, ModelName
from sparkloom_protos.v1.production_pb2 import AliasChange, SetAlias

pages = Blueprint("aliases", __name__)


class History(NamedTuple):
    changes: Sequence[AliasChange] = ()

    @property
    def versions(self) -> list[int]:
        """The last is the alias's, and the one before is what a rollback restores."""
        stack: list[int] = []
        for change in self.changes:
            stack = {"set": [*stack, change.version], "rollback": stack[:-1]}.get(change.action, [])
        return stack


def histories(model: ModelInfo) -> dict[str, History]:
    """By alias. Only the owner and an admin may read them."""
    if not (is_mine(model.owner) or me().admin):
        return {}
    owner = foreign(model.owner)
    found = ask(aliases={"name": model.name, "owner": owner, "all_tenants": owner is not None}).aliases
    return {each.alias: History(each.history) for each in found.aliases}


@pages.route("/models/<name>/<int:version>/promote", methods=["GET", "POST"])
def promote(name: str, version: int) -> ResponseReturnValue:
    model = version_of(name, version)
    alias = (given("alias") or "production").lower()
    wanted = build(
        SetAlias, {"model": {"id": model.id, "owner": model.owner}, "alias": alias}, owner="promote"
    )

    def move(options: dict[str, Any]) -> int:
        if table := request.form.get("table", "").strip():
            link = loom()._link
            rows = link.in_session(lambda session: _analysed(session.read.table(table)))
            Model(link, model).set_alias(alias, if_better_on=rows, **options)
        else:
            wanted.MergeFrom(build(SetAlias, options, owner="promote"))
            act(set_alias=wanted)
        return version

    return _confirmed("promote.html", model, alias, move)


@pages.route("/models/<name>/aliases/<alias>/rollback", methods=["GET", "POST"])
def rollback(name: str, alias: str) -> ResponseReturnValue:
    model = version_of(name, None)
    if (history := histories(model).get(alias)) is None:
        raise NotFoundError(f"You have no alias {name}@{alias}.")
    for earlier in history.versions[-2:-1]:
        try:
            version_of(name, earlier)
        except NotFoundError:
            raise NotFoundError(
                f"{name}@{alias} cannot go back to version {earlier}, which has been deleted. Its owner can "
                "promote another version instead."
            ) from None

    def move(options: dict[str, Any]) -> int:
        values = {"name": name, "alias": alias, "owner": foreign(model.owner), **options}
        return act(rollback=build(ModelName, values, owner="rollback")).model.version

    return _confirmed("rollback.html", model, alias, move)


def _confirmed(
    template: str, model: ModelInfo, alias: str, move: Callable[[dict[str, Any]], int]
) -> ResponseReturnValue:
    history, refusal = histories(model).get(alias, History()), None
    if request.method == "POST":
        try:
            if request.form["changes"] != str(len(history.changes)):
                raise BusyError(
                    f"{model.name}@{alias} has changed since that page was shown, so nothing more was done. "
                    "This is how it stands now."
                )
            note = request.form.get("note", "").strip() or None
            version = move({"note": note, "force": "force" in request.form})
        except UnreachableError:
            raise
        except SparkloomError as error:
            refusal = error
        else:
            flash(f"{model.name}@{alias} now stands for version {version}.")
            return redirect(family_url(model.name, model.owner), 303)
    title = f"{model.name}@{alias}"
    functions = ask(functions={"search": title}).functions.functions if is_mine(model.owner) else []
    followers = [each.name for each in functions if each.target == title]
    page = render_template(
        template, model=model, alias=alias, history=history, followers=followers, refusal=refusal
    )
    return page, 400 if refusal else 200


def _analysed(frame: Any) -> Any:
    """So that a wrong name gets Spark's own message."""
    _ = frame.schema
    return frame
