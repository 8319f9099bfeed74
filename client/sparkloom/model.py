from __future__ import annotations

import json
import os
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Unpack

from sparkloom.comparison import Comparison
from sparkloom.data.tables import Rows, Table
from sparkloom.display import notebook, summaries, tracking
from sparkloom.display.model_card import model_card
from sparkloom.evaluation import Evaluation
from sparkloom.inference_options import EvaluateOptions
from sparkloom.mistakes import MistakeOptions, ranked
from sparkloom.options.descriptions import spells_out_options
from sparkloom.options.messages import build
from sparkloom.search.searcher import Searcher
from sparkloom.transport import transfers
from sparkloom.transport.spark import DataFrame
from sparkloom_protos.errors import NotBetterError, PlanError
from sparkloom_protos.v1 import models_pb2
from sparkloom_protos.v1.comparisons_pb2 import Compare, Promote
from sparkloom_protos.v1.production_pb2 import SetAlias


@spells_out_options
class Model(Searcher):
    """One fixed set of weights on the server, to predict with, download, promote or share."""

    @property
    def id(self) -> str:
        """Names this one version, whatever happens to its name."""
        return self._info.id

    @property
    def name(self) -> str:
        """Empty for a model from `pretrained`."""
        return self._info.name

    @property
    def owner(self) -> str:
        """The tenant that it belongs to."""
        return self._info.owner

    @property
    def shared_with(self) -> list[str]:
        """The tenants that may read it. Refreshed only by this handle's `share` and `unshare`."""
        return list(self._info.shared_with)

    @property
    def aliases(self) -> list[str]:
        """Those that pointed at it when this handle was made, or last set one."""
        return list(self._info.aliases)

    @property
    def version(self) -> int:
        """From 1 for each name, or 0 for a model from `pretrained`."""
        return self._info.version

    @property
    def base_model(self) -> str:
        """The hub id and commit, the stored model or the folder that it started from."""
        return self._info.base_model

    @property
    def parent(self) -> Model | None:
        """The stored version that it was trained from, if there is one that you may read."""
        if not self._info.HasField("parent"):
            return None
        return Model(self._link, self._link.query(model=self._info.parent).model)

    @property
    def created_at(self) -> datetime:
        """When it was stored, in UTC."""
        return datetime.fromtimestamp(self._info.created_at, timezone.utc)

    @property
    def job_id(self) -> str | None:
        """The job that trained it, if one did."""
        return self._info.job_id or None

    @property
    def metrics(self) -> dict[str, float]:
        """The validation metrics of the job that trained it."""
        return dict(sorted(self._info.metrics.items()))

    @property
    def labels(self) -> list[Any]:
        """Its classes, in the order of their logits."""
        return json.loads(self._info.labels or "[]")

    def mistakes(self, data: Rows, **options: Unpack[MistakeOptions]) -> DataFrame:
        """Ranks labelled rows, those whose labels are likeliest to be wrong first. It runs the model at once.

        Gives every row, with `suggested_label`, `mistake_score` and `trained_on`. The score is the model's
        probability that the label is wrong, or for a regression the distance between the two numbers. A model
        may have learned the wrong labels of the rows that it was trained on, so those get a warning.

        Args:
            data: A DataFrame, or rows on the client.
        """
        return ranked(self, data, options)

    def download(
        self,
        folder: str | os.PathLike[str],
        *,
        adapter: bool = False,
        format: Literal["transformers", "onnx"] | None = None,
        precision: Literal["fp32", "bf16", "fp16"] | None = None,
        progress: bool = True,
    ) -> Path:
        """Writes a folder that `from_pretrained` opens.

        Args:
            folder: A new or empty folder, or an earlier download.
            adapter: Downloads only the LoRA adapter, which is otherwise merged.
            format: By default "transformers". With "onnx", model.onnx takes the place of the weights.
            precision: The type of the weights. By default, the narrowest that keeps what was learned.
            progress: Shows a bar.
        """
        values = {"model": self._reference, "adapter": adapter, "format": format, "precision": precision}
        request = build(models_pb2.ExportModel, values, owner="download")
        return transfers.download(self._link, request, folder, progress=progress, card=self.card())

    def to_mlflow(
        self, *, name: str | None = None, experiment: str = "sparkloom", tracking_uri: str | None = None
    ) -> str:
        """Registers it as the next version of `name` in MLflow, and gives that version's URI.

        Needs sparkloom[mlflow]. The model carries the server's code, and lists the packages that it needs.
        """
        if not (name := name or self.name):
            raise PlanError("This model has no name to register it under.", option="name")
        request = models_pb2.ExportModel(model=self._reference, format="mlflow")
        download = partial(transfers.download, self._link, request, progress=True, card=self.card())
        return tracking.register_with_mlflow(self._info, download, name, experiment, tracking_uri)

    def set_alias(
        self,
        alias: str,
        *,
        note: str | None = None,
        force: bool = False,
        if_better_on: Table | None = None,
        metric: str | None = None,
        by: str | None = None,
        generate: bool = False,
        **options: Unpack[EvaluateOptions],
    ) -> Comparison | None:
        """Makes "name@alias" stand for this version, for every function that follows it too.

        Args:
            alias: Such as "production".
            note: Why, for the alias's history.
            force: Moves it even if that breaks a function, a program or a tenant that uses it.
            if_better_on: Labelled rows. The alias moves only if they show that this version is better than
                its present one, and the comparison is returned. Otherwise NotBetterError is raised.
            metric: As in `Loom.compare`, like `by`, `generate` and the other options.
            by: It is only reported. All the rows together decide.
        """
        values: dict[str, Any] = {
            "alias": alias.lower() if isinstance(alias, str) else alias,
            "note": note,
            "force": force or None,
        }
        if if_better_on is None:
            given = {"metric": metric, "by": by, "generate": generate, **options}
            for name in filter(given.get, given):
                raise PlanError(
                    f"set_alias has no option {name!r}, unless it compares.", option="if_better_on"
                )
            request = build(SetAlias, {"model": self._reference, **values}, owner="set_alias")
            self._info = self._link.command(set_alias=request).model
            return None
        values |= {"candidate": self._evaluate_message(by, generate, options), "metric": metric}
        comparison = self._promote(build(Promote, values, owner="set_alias"), if_better_on)
        if comparison:
            comparison._warn()
        return comparison

    def results(self) -> list[Evaluation | Comparison]:
        """The latest evaluations and comparisons of this version, newest first. Only its owner has them."""
        return [
            Comparison(each.comparison) if each.HasField("comparison") else Evaluation(each.evaluation)
            for each in self._link.query(results=self._reference).results.results
        ]

    def card(self) -> str:
        """A model card in Markdown: base model, data fingerprint, settings and metrics."""
        task = self._task_class
        return model_card(self._info, "transformers" if task._has_base_model else None, task._pipeline_tag)

    def share(self, tenant: str) -> None:
        """Lets a tenant, or "*" for all, use and download this version, as loom.model("you/name")."""
        self._share({"tenant": tenant})

    def unshare(self, tenant: str) -> None:
        """Undoes `share(tenant)`, from the tenant's next query on. It keeps what it has trained."""
        self._share({"tenant": tenant, "withdraw": True})

    def delete(self) -> None:
        """Removes this version, unless your alias or function uses it. Your own DataFrames still work."""
        self._link.command(delete_model=self._reference)

    def __repr__(self) -> str:
        return f"<Model {summaries.model_title(self._info)} {self.task}>"

    def _repr_html_(self) -> str:
        return notebook.model_html(self._info)

    def _compare(self, others: Sequence[Model], request: Compare, data: Table) -> Comparison:
        send = partial(self._link.interruptible, tags=request.first.tags, compare=request)
        return Comparison(self._on_rows(request.first, data, send, others).comparison)

    def _promote(self, request: Promote, data: Table) -> Comparison | None:
        send = partial(self._link.interruptible, tags=request.candidate.tags, promote=request)
        promotion = self._on_rows(request.candidate, data, send).promotion
        if not promotion.refusal:
            self._info = promotion.model
            return Comparison(promotion.comparison) if promotion.HasField("comparison") else None
        comparison = Comparison(promotion.comparison)
        error = NotBetterError("\n\n".join([promotion.refusal, comparison.report(), *comparison.warnings]))
        error.comparison = comparison
        raise error

    def _share(self, values: dict[str, Any]) -> None:
        request = build(models_pb2.ShareModel, {"model": self._reference, **values}, owner="share")
        self._info = self._link.command(share_model=request).model
