"""Histories and models for other tools: matplotlib, MLflow and TensorBoard. Each is an optional extra."""

from __future__ import annotations

import importlib
import itertools
import json
import logging
import os
import re
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparkloom.display import summaries
from sparkloom.display.text import flattened
from sparkloom_protos.errors import NotFoundError, PlanError, SetupError
from sparkloom_protos.rules import MLFLOW_KIT
from sparkloom_protos.v1.jobs_pb2 import JobInfo
from sparkloom_protos.v1.models_pb2 import ModelInfo

History = Sequence[dict[str, Any]]

_TRAINING_VALUES = ("loss", "learning_rate", "epoch", "examples_per_second")
_JOB_TAG = "sparkloom.job_id"
_MLFLOW_STATUS = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}


def series(history: History) -> dict[str, dict[int, float]]:
    """Each value by step, under the names that transformers' Trainer gives them in TensorBoard."""
    found: dict[str, dict[int, float]] = {}
    for entry in history:
        values = {f"train/{name}": entry[name] for name in _TRAINING_VALUES}
        for name, value in (
            values | {f"eval/{key}": value for key, value in entry["metrics"].items()}
        ).items():
            found.setdefault(name, {})[entry["step"]] = value
    return found


def plot(job: JobInfo, history: History) -> Any:
    pyplot = optional_module("matplotlib.pyplot", "notebook")
    curves = series(history)
    if not curves:
        raise NotFoundError(f"Job {job.id} has not finished a round, so there is nothing to plot.")
    losses = {"training": curves["train/loss"], "validation": curves.pop("eval/loss", {})}
    metrics = {
        name.removeprefix("eval/"): curve for name, curve in curves.items() if name.startswith("eval/")
    }
    shares = {name: curve for name, curve in metrics.items() if all(-1 <= y <= 1 for y in curve.values())}
    # A perplexity of 300 would flatten an accuracy drawn beside it.
    panels = [("loss", losses), *([("validation", shares)] if shares else [])]
    panels += [(name, {"validation": curve}) for name, curve in metrics.items() if name not in shares]
    with pyplot.rc_context({"text.parse_math": False}):
        figure, (row,) = pyplot.subplots(
            1, len(panels), figsize=(4.5 * len(panels), 3.2), squeeze=False, layout="constrained"
        )
        figure.suptitle(job.name)
        for axes, (title, lines) in zip(row, panels, strict=True):
            # Dashes, since metrics often coincide and would hide one another.
            for (name, curve), dashes in zip(lines.items(), itertools.cycle(("-", "--", "-.", ":"))):
                if curve:
                    marker = "." if len(curve) < 50 else ""
                    axes.plot(list(curve), list(curve.values()), label=name, linestyle=dashes, marker=marker)
            axes.set(title=title, xlabel="step")
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.grid(alpha=0.3)
            axes.legend()
    # Or a notebook would show it twice: as pyplot's open figure, and as the cell's value.
    pyplot.close(figure)
    return figure


def to_mlflow(job: JobInfo, history: History, experiment: str, tracking_uri: str | None) -> str:
    client, experiment_id = _mlflow_experiment(experiment, tracking_uri)
    entities = importlib.import_module("mlflow.entities")
    earlier = client.search_runs([experiment_id], f"tags.`{_JOB_TAG}` = '{job.id}'")
    run = (
        earlier[0]
        if earlier
        else client.create_run(experiment_id, int(job.created_at * 1000), {_JOB_TAG: job.id}, job.name)
    )
    run_id, now = run.info.run_id, int(time.time() * 1000)
    metrics = []
    for name, curve in series(history).items():
        key = re.sub(r"[^\w./ -]", "_", name)
        logged = (
            {each.step for each in client.get_metric_history(run_id, key)} if key in run.data.metrics else ()
        )
        metrics += [
            entities.Metric(key, value, now, step) for step, value in curve.items() if step not in logged
        ]
    settings = flattened({"base_model": job.base_model, **summaries.settings_of(job.settings)})
    params = [
        entities.Param(name, str(value)) for name, value in settings.items() if name not in run.data.params
    ]
    client.log_batch(run_id, metrics, params)
    if job.status in _MLFLOW_STATUS:
        client.set_terminated(run_id, _MLFLOW_STATUS[job.status], int(job.finished_at * 1000))
    else:
        client.update_run(run_id, status="RUNNING")
    return run_id


def register_with_mlflow(
    model: ModelInfo, download: Callable[[Path], Path], name: str, experiment: str, tracking_uri: str | None
) -> str:
    client, experiment_id = _mlflow_experiment(experiment, tracking_uri)
    tags = {"sparkloom.model": summaries.full_name(model), "sparkloom.model_id": model.id}
    with tempfile.TemporaryDirectory() as scratch:
        optional_module("mlflow.pyfunc", "mlflow")
        _save_mlflow_model(download(Path(scratch, "files")), folder := Path(scratch, "model"))
        run = client.create_run(experiment_id, tags=tags, run_name=summaries.model_title(model)).info
        client.log_artifacts(run.run_id, str(folder), "model")
    client.set_terminated(run.run_id)
    try:
        client.create_registered_model(name)
    except importlib.import_module("mlflow.exceptions").MlflowException as error:
        if not error.error_code.endswith("ALREADY_EXISTS"):
            raise PlanError(f"MLflow refuses the model: {error}") from None
    version = client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, tags)
    return f"models:/{name}/{version.version}"


def _save_mlflow_model(files: Path, target: Path) -> None:
    """From what the server sent. Its code is only copied, so this needs no torch."""
    from mlflow import __version__, models, pyfunc

    with zipfile.ZipFile(archive := files / MLFLOW_KIT) as opened:
        opened.extractall(unpacked := target.with_name("kit"))
    archive.unlink()
    kit = json.loads((unpacked / "kit.json").read_text())
    signature = models.ModelSignature.from_dict(kit["signature"])
    # MLflow then leaves inputs to the model. Its own check takes named columns or plain lists, never both.
    signature._is_signature_from_type_hint = True
    # The full mlflow would bring a tracking server, and its limits on the versions of pandas and pyarrow.
    requirements = [f"mlflow-skinny=={__version__}", *kit["requirements"]]
    with _without_advice():
        pyfunc.save_model(
            str(target),
            loader_module=kit["loader_module"],
            data_path=str(files),
            code_paths=list(map(str, (unpacked / "code").iterdir())),
            signature=signature,
            pip_requirements=requirements,
        )
    # MLflow notes this process's Python, but the packages and any pickled functions are for the server's.
    for name in ("MLmodel", "python_env.yaml", "conda.yaml"):
        text = (target / name).read_text(encoding="utf-8")
        changed = re.sub(r"(?m)^( *python(_version)?: |- python=).*", rf"\g<1>{kit['python']}", text)
        (target / name).write_text(changed, encoding="utf-8")


@contextmanager
def _without_advice() -> Iterator[None]:
    """MLflow would ask for an input example, and list each requirement that a thin client lacks."""
    logger = logging.getLogger("mlflow.utils.requirements_utils")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*input example")
            yield
    finally:
        logger.disabled = was_disabled


def _mlflow_experiment(name: str, tracking_uri: str | None) -> tuple[Any, str]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    client = optional_module("mlflow", "mlflow").MlflowClient(tracking_uri)
    found = client.get_experiment_by_name(name)
    return client, found.experiment_id if found else client.create_experiment(name)


def to_tensorboard(job: JobInfo, history: History, log_dir: str | os.PathLike[str]) -> Path:
    writer_type = optional_module("tensorboard.summary", "tensorboard").Writer
    folder = Path(log_dir).expanduser() / f"{job.name}-{job.id[:8]}"
    earlier = list(folder.glob("events.out.tfevents.*"))
    writer = writer_type(str(folder))
    try:
        for name, curve in series(history).items():
            for step, value in curve.items():
                writer.add_scalar(name, value, step)
    finally:
        writer.close()
    for file in earlier:
        file.unlink()
    return folder


def optional_module(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(f"{error}. Install sparkloom[{extra}].") from None
