from __future__ import annotations

import os
from typing import Any

from typing_extensions import Unpack

from sparkloom import plans, production
from sparkloom.display import notebook, summaries
from sparkloom.endpoints import EndpointOptions, endpoint_in, open_message
from sparkloom.inference_options import PredictOptions
from sparkloom.model import Model
from sparkloom.options.descriptions import spells_out_options
from sparkloom.options.messages import build, refuse_unknown
from sparkloom.tasks import Task
from sparkloom.training_options import HubOptions
from sparkloom.transport import listings, transfers
from sparkloom.transport.link import Link
from sparkloom_protos.errors import NotFoundError, PlanError, suggest
from sparkloom_protos.v1 import models_pb2, production_pb2


@spells_out_options
class Catalog:
    """The part of a `Loom` that finds and names things: models, endpoints, aliases and functions."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def model(self, name: str) -> Model:
        """A stored model: "topics:2", "topics@production", or "topics" for the latest version.

        "ada/topics" is one that ada shares. The handle keeps its version, whatever an alias does later.
        "endpoint:big" is `endpoint("big")`.
        """
        if endpoint := endpoint_in(name):
            return self.endpoint(endpoint)
        return Model(self._link, self._link.query(model=production.parse_name(name)).model)

    def models(
        self,
        *,
        name: str | None = None,
        search: str | None = None,
        latest: bool = False,
        newest_first: bool = False,
        limit: int | None = None,
        all_tenants: bool = False,
    ) -> list[Model]:
        """The versions of your stored models, by name. A version is listed if it passes every filter.

        Args:
            name: Such as "topics", or "ada/topics" for those that ada shares.
            search: A part of a model's name, task or base model.
            latest: Gives only the latest version of each name.
            newest_first: Gives each name's versions from the latest down.
            limit: Gives only the first this many.
            all_tenants: Adds those that others share with you.
        """
        listing = listings.model_listing(
            name=name, search=search, latest=latest, newest_first=newest_first, all_tenants=all_tenants
        )
        found, total = listings.fetch(self._link, "models", listing, limit)
        models = (Model(self._link, info) for info in found)
        return notebook.Listing(models, "Models", summaries.model_line, total)

    def storage(self) -> dict[str, Any]:
        """What you keep in the store: `stored_bytes`, the `parts` that add up to it, and `quota_bytes`.

        `uncounted` lists what is also kept for you: hub copies that nothing uses, and deleted models.
        """
        return summaries.storage_values(self._link.query(storage={}).storage)

    def delete_pretrained(self, model: str) -> None:
        """Gives up a hub model or a folder that you have opened, so that it stops counting as stored.

        It still counts while a job or a stored version uses its files. You can open it again at any time.

        Args:
            model: A hub id, alone or with its commit, or a folder's URI, as `storage` names them.
        """
        parts = [part for part in self._link.query(storage={}).storage.parts if part.name]
        named = [part for part in parts if model in (part.name, summaries.without_commit(part.name))]
        if not named:
            names = (summaries.without_commit(part.name) for part in parts)
            raise NotFoundError(f"No copy of {model!r} counts as stored. {suggest(str(model), names)}")
        if not any(part.imported for part in named):
            raise PlanError(f"Only jobs or stored versions use {model}. Delete those to free it.")
        for model_id in (each for part in named for each in part.imported):
            self._link.command(delete_model={"id": model_id})

    def pretrained(self, model: str, *, task: Task | None = None, **options: Unpack[HubOptions]) -> Model:
        """A hub model, or a folder on the cluster, to use as it is. By default its config names the task."""
        refuse_unknown("pretrained", options, ("task", *HubOptions.__annotations__))
        source = plans.model_source(model, **options)
        request = models_pb2.ImportModel(
            source=source, task=None if task is None else plans.task_message(task)
        )
        return Model(self._link, self._link.command(import_model=request, shown=True).model)

    def endpoint(
        self, name: str | None = None, *, task: Task | None = None, **options: Unpack[EndpointOptions]
    ) -> Model:
        """A model behind an OpenAI-compatible server, such as vLLM or a hosted API.

        Args:
            name: One that `endpoints` lists. With `url`, the name that its tokens are counted under.
            task: Names the columns that it reads. By default, `prompt` and `completion`, or `text` to embed.
        """
        return Model(self._link, self._link.command(open_endpoint=open_message(name, task, options)).model)

    def endpoints(self) -> list[dict[str, Any]]:
        """Those that the operator lets you use, each with its model, its kind and its limits."""
        return list(map(production.all_fields, self._link.query(endpoints={}).endpoints.endpoints))

    def upload(
        self, folder: str | os.PathLike[str], *, name: str, task: Task | None = None, progress: bool = True
    ) -> Model:
        """Stores a folder that `save_pretrained` wrote on this machine, as the next version of `name`."""
        values = {"name": name, "task": None if task is None else plans.task_message(task)}
        request = build(models_pb2.FinishUpload, values, owner="upload")
        return Model(self._link, transfers.upload(self._link, folder, request, progress=progress))

    def aliases(self, *, all_tenants: bool = False) -> list[dict[str, Any]]:
        """Your aliases, each with its version and its history. A dropped one has the version None.

        An admin may ask for those of `all_tenants`, which are named as in "ada/router@production".
        """
        found = self._link.query(aliases={"all_tenants": all_tenants}).aliases.aliases
        return list(map(production.alias_row, found))

    def rollback(self, alias: str, *, note: str | None = None, force: bool = False) -> Model:
        """Points an alias, such as "router@production", at the version before, and returns that.

        Called again, it goes further back. `note` and `force` are as in `Model.set_alias`. An admin may name
        another tenant's, as in "ada/router@production".
        """
        request = production.parse_name(alias)
        request.MergeFrom(
            build(models_pb2.ModelName, {"force": force or None, "note": note}, owner="rollback")
        )
        return Model(self._link, self._link.command(rollback=request).model)

    def drop_alias(self, alias: str) -> None:
        """Removes an alias that no function follows. Its history stays."""
        self._link.command(drop_alias=production.parse_name(alias))

    def create_function(
        self, name: str, model: str | Model, *, replace: bool = False, **options: Unpack[PredictOptions]
    ) -> None:
        """Makes a model a SQL function in all your sessions, from any client, until you drop it.

        Given "router@production", the function follows that alias. Given a handle, another name or a hub
        id, it keeps one version. The model may be one that another tenant shares.
        """
        call = self._stored(model)._call("predict", options)
        alias = production.parse_name(str(model)).alias if production.names_alias(model) else None
        values = {
            "name": name,
            "model": call.model,
            "alias": alias,
            "options": call.options,
            "replace": replace,
        }
        self._link.command(
            create_function=build(production_pb2.CreateFunction, values, owner="create_function")
        )

    def functions(self) -> list[dict[str, Any]]:
        """Your lasting functions, each with its model, the version that it calls now, and its options.

        One whose model is no longer shared has a "problem" that says so.
        """
        return list(map(production.function_row, self._link.query(functions={}).functions.functions))

    def drop_function(self, name: str) -> None:
        """Removes a lasting function from all your sessions."""
        self._link.command(
            drop_function=build(production_pb2.FunctionRef, {"name": name}, owner="drop_function")
        )

    def _stored(self, model: str | Model) -> Model:
        if not isinstance(model, str | Model):
            raise PlanError(f"A model is a handle, or a name such as 'router@production', not {model!r}.")
        if isinstance(model, Model):
            return model
        if "://" in model or model.startswith((".", "/", "~")):
            return self.pretrained(model)
        try:
            return self.model(model)
        except NotFoundError as not_shared:
            if not production.may_be_hub_id(model):
                raise
            try:
                return self.pretrained(model)
            except NotFoundError as error:
                raise NotFoundError(f"{not_shared} {error.problem}", remedy=error.remedy) from None

    def _source(self, model: str | Model) -> models_pb2.ModelSource:
        """Reads a name as `_stored` does, but leaves it to a job to import a model."""
        plans.refuse_path(model)
        if isinstance(model, str) and "://" not in model:
            try:
                model = self.model(model)
            except NotFoundError:
                if not production.may_be_hub_id(str(model)):
                    raise
        return plans.model_source(model)
