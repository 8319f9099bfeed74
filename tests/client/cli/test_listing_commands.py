"""`sparkloom jobs` and `sparkloom models`."""

import sys

import pytest

import sparkloom as sl
from sparkloom.cli import jobs
from sparkloom.display import summaries
from sparkloom.display.text import amount, duration, text_table
from sparkloom_protos.v1.jobs_pb2 import JobInfo
from tests.topics import tiny_classifier, tiny_encoder, topic_rows


@pytest.fixture(scope="module")
def failed(loom, topics_job):
    options = {"optimizer": sl.SGD(lr=1e30), "max_grad_norm": 0, "workers": 1, "max_steps": 4}
    job = loom.train(tiny_encoder().as_uri(), topic_rows(24), task=sl.TextClassification(), **options)
    with pytest.raises(sl.TrainingError):
        job.wait(timeout=300, progress=False)
    return job


def test_jobs_show_their_duration_and_why_they_failed(cli, failed, topics_job):
    header, line, *_ = cli("jobs --status Failed,cancelled --kind train").ok().out.splitlines()
    assert line.startswith(failed.id)
    assert line[header.index("duration") :].startswith(duration(failed.duration.total_seconds()))
    assert line[header.index("failure") :].startswith(failed.failure[:60])
    [row] = cli("jobs list --json --search", failed.id[:12]).json()
    assert row["failure"] == failed.failure
    assert row["run_seconds"] == pytest.approx(failed.duration.total_seconds(), abs=1e-5)
    succeeded = cli("jobs --status succeeded --status queued").ok().out
    assert topics_job.id in succeeded and failed.id not in succeeded


def test_only_a_terminal_gets_a_part_of_the_jobs_and_is_told_so(cli, loom, failed, monkeypatch):
    monkeypatch.setattr(jobs, "_IN_A_TERMINAL", 1)
    count, piped = len(loom.jobs()), cli("jobs").ok()
    assert (len(piped.out.splitlines()), piped.err) == (1 + count, "")
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda stream: True, raising=False)
    cut, whole = cli("jobs --quiet").ok(), cli("jobs --limit", count).ok()
    assert len(cut.out.splitlines()) == 2 and f"{count - 1:,} more. --limit {count} " in cut.err
    assert (len(whole.out.splitlines()), whole.err) == (1 + count, "")
    assert len(cli("jobs --json").json()) == count


def test_models_show_aliases_metrics_and_all_that_is_stored(cli, loom, topics):
    loom.upload(tiny_classifier(), name="listed", progress=False).set_alias("shown")
    assert cli("models --name listed").ok().out.splitlines()[1].split()[:3] == ["listed", "1", "shown"]
    [row] = cli("models --json --search LISTED --latest").json()
    assert (row["name"], row["aliases"]) == ("listed", ["shown"])
    assert cli("models --json --name topics").json()[topics.version - 1]["metrics"] == topics.metrics

    uri = tiny_classifier().as_uri()
    loom.pretrained(uri)
    table, stored = cli("models").ok().out.split("\n\n")
    assert f"accuracy {topics.metrics['accuracy']:.4g}" in table and f"imported model {uri}" in stored
    assert cli("models storage").ok().out == stored
    total = cli("models storage --json").json()["stored_bytes"]
    assert total == loom.usage()[0]["stored_bytes"] and f"{amount(total)}  in all" in stored
    cli("models delete-pretrained", uri).ok()
    assert uri not in cli("models storage").ok().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("jobs --status canceled", "Did you mean 'cancelled'?"),
        ("jobs --status=", "status is empty"),
        ("jobs --kind scoring", "Did you mean 'score'?"),
        ("jobs --limit -1", "not negative"),
        (f"jobs --search {'x' * 1001}", "at most 1,000 characters"),
        ("models --name topics:2", "no version or alias"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_filter_is_named_before_a_server_is_asked(cli, monkeypatch, line, message):
    monkeypatch.delattr("sparkloom.cli.console.connect")
    result = cli(line)
    assert result.code == 2 and message in result.err


def test_a_failure_takes_one_line_and_cannot_drive_the_terminal():
    job = JobInfo(
        person="\x9b2J", failure={"message": "Label '\x1b]0;x\x07\u202e'\r\n  is new. " + "word " * 99}
    )
    _, line = text_table([summaries.job_line(job)]).split("\n")
    assert line.isprintable() and r"'\x1b]0;x\x07\u202e' is new. word" in line and line.endswith("...")


def test_durations_and_sizes_round_into_the_next_unit():
    seconds = {0.2: "0s", 59.6: "1m 00s", 187: "3m 07s", 3599.7: "1h 00m", 90_000: "1d 01h"}
    assert {each: duration(each) for each in seconds} == seconds
    assert [amount(each) for each in (0, 999, 1500, 999_990, 2_500_000_000)] == [
        *("0 B", "999 B", "1.5 kB", "1.0 MB", "2.5 GB")
    ]
