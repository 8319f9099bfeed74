"""What a scheduler learns from an exit code. test_usage.py and test_commands.py cause the other codes."""

import re
import signal
from pathlib import Path

import pytest

import sparkloom as sl
from sparkloom.cli import exit_codes
from sparkloom_protos.errors import from_wire, to_wire
from sparkloom_protos.spark_errors import translate
from tests.served import refusal
from tests.topics import tiny_encoder

MANUAL = Path(__file__).parents[3] / "docs/cli.md"
ABORTED = (
    "Job aborted due to stage failure: Task 0 in stage 1.0 failed 4 times, most recent failure: Lost task"
)


def test_the_manual_lists_every_code():
    rows = re.findall(r"(?m)^\| ([\d, ]+) \|", MANUAL.read_text())
    others = {0, exit_codes.FAILED, exit_codes.INTERRUPTED, exit_codes.BROKEN_PIPE, 128 + signal.SIGTERM}
    assert {int(code) for row in rows for code in row.split(",")} == {*exit_codes._CODES.values(), *others}


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (sl.TrainingError("It diverged."), 1),
        (sl.NotAllowedError("No."), 5),
        (sl.SetupError("Install it."), 7),
        (sl.StoreError("The store is down."), 12),
        (sl.CorruptFileError("A checksum is wrong."), 1),
        (
            translate(
                Exception(f"{ABORTED} 0.3 (TID 3) (host executor 1): ExecutorLostFailure (executor 1)")
            ),
            12,
        ),
        (translate(Exception(f"{ABORTED} 0.3 (TID 3) (host executor 1): java.io.IOException: damaged")), 3),
    ],
)
def test_an_error_from_the_server_keeps_its_code(error, code):
    assert exit_codes.exit_code(from_wire(to_wire(error))) == code


def test_a_job_that_fails(cli):
    Path("rows.csv").write_text("text,label\ncat,a\nrome,b\n")
    start = f"train rows.csv --model {tiny_encoder().as_uri()} --task text-classification --workers 1"
    result = cli(f"{start} --name cli-failing --collate-fn math:sqrt")
    assert result.code == 1 and "collate_fn" in result.err


def test_a_nightly_job_tells_new_rows_from_none_and_from_too_many_bad_ones(cli, topics, tmp_path):
    def night(rows):
        query = f"SELECT id, if(id < 4, 'cat', NULL) AS text FROM range({rows})"
        return cli(f"score topics --key id --to {tmp_path}/out --incremental --max-failed 1 --query", query)

    def counts(result):
        return dict(line.split() for line in result.ok().out.splitlines()[2:5])

    assert counts(night(5)) == {"new_rows": "5", "already_scored_rows": "0", "failed_rows": "1"}
    assert counts(night(4)) == {"new_rows": "0", "already_scored_rows": "4", "failed_rows": "0"}
    failed = night(7)
    command = re.search(r"`sparkloom (jobs failed-rows \w+)`", failed.err)[1]
    assert failed.code == 9 and {5, 6} <= {row["id"] for row in cli(command).json_lines()} <= {4, 5, 6}


def test_an_output_that_another_job_writes(cli, server, served, tmp_path):
    served.reset(seconds=60)
    Path("rows.csv").write_text("id,prompt\n1,hi\n")
    score = f"score endpoint:big rows.csv --key id --to {tmp_path}/out --incremental"
    job = cli(f"{score} --detach --remote {server.url}").ok().out.strip()
    try:
        assert cli(score).code == 10
    finally:
        cli(f"jobs cancel {job}").ok()
        cli(f"jobs watch {job}")


def test_an_endpoint_that_fails(cli, served):
    served.answer = lambda call: refusal(402)
    assert cli("generate endpoint:big --input hi").code == 12


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_command_that_is_stopped_names_the_job_that_goes_on(cli, topics_job, monkeypatch, stop, code):
    monkeypatch.setattr(sl.Job, "_follow", lambda *_: signal.raise_signal(stop))
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = cli(f"jobs watch {topics_job.id}")
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert result.code == code and f"sparkloom jobs watch {topics_job.id}" in result.err
