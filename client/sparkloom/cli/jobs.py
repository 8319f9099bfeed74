"""`sparkloom jobs`."""

from __future__ import annotations

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparkloom.cascade_report import CascadeReport
from sparkloom.cli import console, flags, writing
from sparkloom.cli.files.writers import open_output, require_folder
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.display import summaries
from sparkloom.display.text import text_fields, text_table
from sparkloom.job import STILL_RUNS, Job
from sparkloom.loom import Loom
from sparkloom.scoring import ScoringJob
from sparkloom.transport import fetching, listings
from sparkloom_protos.errors import PlanError

_LIMITS = ("token_budget", "max_failed")
_FILTERS = ("status", "kind", "search", "owner")
_IN_A_TERMINAL = 30
_PICTURES = (".png", ".svg", ".pdf")
_EXAMPLES = """\
sparkloom jobs
sparkloom jobs --status failed,cancelled --search router
sparkloom jobs watch 3f2a
sparkloom jobs show 3f2a --json
sparkloom jobs plot 3f2a --output job.png"""


def add_commands(root: Parser) -> None:
    parser = root.command("jobs", list_jobs, "[COMMAND]", examples=_EXAMPLES)
    commands = [parser, parser.command("list", list_jobs)]
    for listing in commands:
        flags.add_options(listing, Loom.jobs, (*_FILTERS, "limit"))
        listing.flags["--limit"].help = f"Lists only the newest N. In a terminal it is {_IN_A_TERMINAL}."
    for run in (watch, show, plot, logs, examples, failed_rows, cancel, resume, delete):
        command = parser.command(run.__name__.replace("_", "-"), run, "ID")
        command.add_argument("id", metavar="ID", help="The job's id, or a unique prefix of it.")
        if run in (watch, examples, resume):
            add_waiting_flags(command, detach=run is resume)
        if run is resume:
            flags.add_options(command, Job.resume, _LIMITS)
        if run is failed_rows:
            writing.add_output_flags(command)
        if run is plot:
            text = f"The extension sets the format: {', '.join(_PICTURES)}."
            command.add_argument("-o", "--output", metavar="FILE", required=True, help=text)
        if run is logs:
            command.add_argument("-f", "--follow", action="store_true", help="Goes on until the job ends.")
        commands.append(command)
    for command in commands:
        command.add_argument("--all-tenants", action="store_true", help="For an admin: everyone's jobs.")


def seconds(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError
    return float(text)


def add_waiting_flags(parser: Parser, *, detach: bool) -> None:
    parser.add_argument(
        "--timeout", type=seconds, metavar="SECONDS", help="Stops waiting. The job keeps running."
    )
    if detach:
        parser.add_argument("--detach", action="store_true", help="Prints the job's id, and does not wait.")


def refuse_detaching_from_local(arguments: Arguments) -> None:
    if "detach" in arguments and console.is_local(arguments):
        raise PlanError("--detach needs a server that outlives this command. Pass --remote sc://host:15002.")


def follow(job: Job[object], arguments: Arguments) -> None:
    if "detach" in arguments:
        console.show(arguments, summaries.job_details(job._info), job.id)
        return
    try:
        job._wait(getattr(arguments, "timeout", None), console.is_watched(arguments))
    except (KeyboardInterrupt, SystemExit):  # The second is from SIGTERM.
        console.say(f"{STILL_RUNS} {console.HINTS['attach_job'].format(job.id)}")
        raise
    details = summaries.job_details(job._info)
    counts = {name: count for name, count in details["counts"].items() if count}
    made = "output" if "output" in details else "model"
    if made == "output":
        counts = _of_scoring(counts)
    summary = {made: details[made], "job": job.id, **counts, "loss": details["loss"]}
    validated = {f"eval_{name}": value for name, value in details["metrics"].items()}
    values, report = _report(job)
    console.show(
        arguments, details | values, "\n\n".join(filter(None, [text_fields(summary | validated), report]))
    )


def _report(job: Job[object]) -> tuple[dict[str, Any], str]:
    """A cascade's, as values and as text."""
    if not job._info.HasField("cascade"):
        return {}, ""
    report = CascadeReport(job._info)
    return {"cascade": report.to_dict()}, repr(report)


def _of_scoring(counts: dict[str, int]) -> dict[str, int]:
    """Three of them are shown even if they are 0, so that a night with nothing new says so."""
    new = counts.pop("rows", 0) - counts.get("retried_rows", 0)
    return {"new_rows": new, "already_scored_rows": 0, "failed_rows": 0, **counts}


def _job(arguments: Arguments) -> Job[Any]:
    return console.loom_of(arguments).job(arguments.id)


def list_jobs(arguments: Arguments) -> None:
    """List your jobs, newest first, or act on one."""
    filters = flags.given(arguments, (*_FILTERS, "all_tenants"))
    is_read_by_eye = sys.stdout.isatty() and "json" not in arguments
    limit = getattr(arguments, "limit", _IN_A_TERMINAL if is_read_by_eye else None)
    # So that a mistake shows before a server starts.
    listings.job_listing(**filters)
    listings.check_limit(limit)
    console.show_listing(
        arguments, console.loom_of(arguments).jobs(**filters, limit=limit), summaries.job_row
    )


def watch(arguments: Arguments) -> None:
    """Follow a job to its end. Ctrl-C stops watching, not the job."""
    follow(_job(arguments), arguments)


def show(arguments: Arguments) -> None:
    """Print a job's state, settings, notes, and its history or its report."""
    job = _job(arguments)
    info, history = job._info, job.history()
    details = {**summaries.job_details(info), "settings": summaries.settings_of(info.settings)}
    values, report = _report(job)
    parts = (
        text_fields(details),
        report,
        "\n".join([*info.notes, *info.warnings]),
        text_table([summaries.round_row(entry) for entry in history]),
    )
    more = {"notes": list(info.notes), "warnings": list(info.warnings), "history": history}
    console.show(arguments, details | values | more, "\n\n".join(filter(None, parts)))


def plot(arguments: Arguments) -> None:
    """Save a picture of a training job's loss and metrics, or of a cascade's agreement against its cost."""
    ending = Path(arguments.output).suffix.lower()
    if ending not in _PICTURES:
        raise PlanError(f"Cannot write {arguments.output!r}. End its name in {', '.join(_PICTURES)}.")
    require_folder(arguments.output)
    figure = _job(arguments).plot()
    with open_output(arguments.output) as stream:
        figure.savefig(stream, format=ending[1:], dpi=150)
    console.show(arguments, {"saved": arguments.output}, "")


def logs(arguments: Arguments) -> None:
    """Print what a job's workers printed, with their warnings and tracebacks."""
    for line in _job(arguments)._log_lines("follow" in arguments):
        values = {"at": summaries.moment(line.at), "source": line.source, "text": line.text}
        console.show(arguments, values, summaries.log_line(line), indent=None)


def examples(arguments: Arguments) -> None:
    """Print a job's first few examples, with the trained tokens marked."""
    found = _job(arguments).examples(timeout=getattr(arguments, "timeout", None))
    console.show(arguments, list(map(asdict, found)), repr(found))


def failed_rows(arguments: Arguments) -> None:
    """Write the key and the error of each row that a scoring job could not score."""
    write, job = writing.writer(arguments), _job(arguments)
    if not isinstance(job, ScoringJob):
        raise PlanError(f"Job {job.id} trains a model. Only a scoring job has failed rows.")
    write(None, fetching.batches(job.failed_rows()))


def cancel(arguments: Arguments) -> None:
    """Stop a job, and keep its last checkpoint."""
    job = _job(arguments)
    job.cancel()
    console.show(arguments, summaries.job_details(job._refresh()), "")


def resume(arguments: Arguments) -> None:
    """Continue a failed or cancelled job from its last checkpoint."""
    refuse_detaching_from_local(arguments)
    job = _job(arguments).resume(**flags.given(arguments, _LIMITS))
    job._refresh()
    follow(job, arguments)


def delete(arguments: Arguments) -> None:
    """Remove an ended job's record, history and checkpoints. Its model stays."""
    job = _job(arguments)
    job.delete()
    console.show(arguments, {"deleted": job.id}, "")
