"""`sparkloom models`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sparkloom.catalog import Catalog
from sparkloom.cli import console, flags, model_flags
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.display import summaries
from sparkloom.display.text import amount, text_fields, text_table
from sparkloom.model import Model
from sparkloom.options.descriptions import described
from sparkloom.transport import listings
from sparkloom_protos.errors import PlanError

_EXAMPLES = """\
sparkloom models
sparkloom models --name topics --newest-first --limit 5
sparkloom models download topics:2 ./topics
sparkloom models upload ./my-bert --name mine --task text-classification"""
_FILTERS = ("name", "search", "latest", "newest_first", "all_tenants")
_DOWNLOADING = ("adapter", "format", "precision")
_NAME_HELP = "Such as topics:2, topics@production, or topics for the latest version."


def add_commands(root: Parser) -> None:
    parser = root.command("models", list_models, "[COMMAND]", examples=_EXAMPLES)
    for listing in (parser, parser.command("list", list_models)):
        flags.add_options(listing, Catalog.models, ("name", "search", "limit"))
        for name in ("latest", "newest_first", "all_tenants"):
            listing.add_argument(
                flags.flag_of(name), action="store_true", help=described(Catalog.models).get(name)
            )
    parser.command("storage", storage)
    parser.command("show", show, "NAME").add_argument("model", metavar="NAME", help=_NAME_HELP)

    command = parser.command("download", download, "NAME FOLDER")
    command.add_argument("model", metavar="NAME", help=_NAME_HELP)
    command.add_argument("folder", metavar="FOLDER", help=described(Model.download).get("folder"))
    flags.add_options(command, Model.download, _DOWNLOADING)

    command = parser.command("to-mlflow", to_mlflow, "NAME")
    command.add_argument("model", metavar="NAME", help=_NAME_HELP)
    command.add_argument("--name", help="Its name in MLflow. By default, its own.")
    command.add_argument("--experiment", metavar="NAME", help="For the run that holds its files.")
    command.add_argument("--tracking-uri", metavar="URI", help="By default, MLflow's own setting.")

    command = parser.command("upload", upload, "FOLDER --name NAME")
    command.add_argument("folder", metavar="FOLDER", help="A folder that save_pretrained wrote.")
    command.add_argument(
        "--name",
        type=model_flags.model_name,
        required=True,
        help="It is stored as the next version of this name.",
    )
    model_flags.add_task_flags(command, "By default, inferred from the model's config.")
    command.keep_help_short("task")

    for run in (share, unshare):
        command = parser.command(run.__name__, run, "NAME TENANT")
        command.add_argument("model", metavar="NAME", help=_NAME_HELP)
        command.add_argument("tenant", metavar="TENANT", help="A tenant's name, or '*' for all.")

    parser.command("delete", delete, "NAME:VERSION").add_argument("model", metavar="NAME:VERSION")
    command = parser.command("delete-pretrained", delete_pretrained, "MODEL")
    command.add_argument("model", metavar="MODEL", help=described(Catalog.delete_pretrained).get("model"))


def list_models(arguments: Arguments) -> None:
    """List the versions of your stored models and all that you keep in the store, or act on one."""
    filters = flags.given(arguments, _FILTERS)
    # So that a mistake shows before a server starts.
    listings.model_listing(**filters)
    listings.check_limit(limit := getattr(arguments, "limit", None))
    loom = console.loom_of(arguments)
    is_of_all = not flags.given(arguments, ("name", "search", "json"))
    stored = _storage_text(loom.storage()) if is_of_all else ""
    console.show_listing(arguments, loom.models(**filters, limit=limit), summaries.model_row, stored)


def storage(arguments: Arguments) -> None:
    """Print what your stored bytes are for: versions, copies of hub models, job data and more."""
    stored = console.loom_of(arguments).storage()
    console.show(arguments, stored, _storage_text(stored))


def _storage_text(stored: dict[str, Any]) -> str:
    def line(part: dict[str, Any], remark: str = "") -> dict[str, Any]:
        what = " ".join(filter(None, [part["kind"], part["name"], remark]))
        return {"size": amount(part["size_bytes"]).rjust(8), "stored": what}

    quota = f", of a quota of {amount(stored['quota_bytes'])}" if stored["quota_bytes"] else ""
    total = {"kind": f"in all{quota}", "name": "", "size_bytes": stored["stored_bytes"]}
    uncounted = (line(part, "(kept, but not counted)") for part in stored["uncounted"])
    return text_table([*map(line, stored["parts"]), line(total), *uncounted])


def show(arguments: Arguments) -> None:
    """Print a model's task, columns, labels and metrics."""
    details = summaries.model_details(model_flags.stored_model(arguments)._info)
    console.show(arguments, details, text_fields(details))


def download(arguments: Arguments) -> None:
    """Write a model, with its card, to a folder that from_pretrained opens."""
    folder = model_flags.stored_model(arguments).download(
        arguments.folder, progress=console.is_watched(arguments), **flags.given(arguments, _DOWNLOADING)
    )
    console.show(arguments, {"folder": str(folder)}, str(folder))


def to_mlflow(arguments: Arguments) -> None:
    """Register a model in MLflow."""
    options = flags.given(arguments, ("name", "experiment", "tracking_uri"))
    uri = model_flags.stored_model(arguments).to_mlflow(**options)
    console.show(arguments, {"uri": uri}, uri)


def upload(arguments: Arguments) -> None:
    """Store a model's folder from this machine."""
    task = model_flags.task_from(arguments)
    model = console.loom_of(arguments).upload(
        arguments.folder, name=arguments.name, task=task, progress=console.is_watched(arguments)
    )
    console.show(arguments, summaries.model_details(model._info), summaries.model_title(model._info))


def share(arguments: Arguments) -> None:
    """Let another tenant use and download one version of a model."""
    _change_sharing(arguments, Model.share)


def unshare(arguments: Arguments) -> None:
    """Stop sharing one version of a model."""
    _change_sharing(arguments, Model.unshare)


def _change_sharing(arguments: Arguments, change: Callable[[Model, str], None]) -> None:
    model = model_flags.stored_model(arguments)
    change(model, arguments.tenant)
    readers = ", ".join(model.shared_with) or "nobody"
    text = f"{summaries.full_name(model._info)} is shared with {readers}."
    console.show(arguments, summaries.model_details(model._info), text)


def delete(arguments: Arguments) -> None:
    """Remove one version of a model."""
    model = model_flags.stored_model(arguments)
    title = summaries.model_title(model._info)
    # Without a version, running the command twice would delete two versions.
    if not arguments.model.endswith(f":{model.version}"):
        raise PlanError(f"Name the version to delete. The latest is {title}.")
    model.delete()
    console.show(arguments, {"deleted": title}, "")


def delete_pretrained(arguments: Arguments) -> None:
    """Give up a hub model or a folder that you have opened, so that it stops counting as stored."""
    console.loom_of(arguments).delete_pretrained(arguments.model)
    console.show(arguments, {"deleted": arguments.model}, "")
