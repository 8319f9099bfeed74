"""Help, mistakes and plans: all that needs no server."""

import argparse
import dataclasses
import io
import json
import re
import shlex
import socket
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkloom as sl
from sparkloom import plans
from sparkloom.cli import build_parser, console, inference, main, model_flags, plan_files, train
from sparkloom.cli.parser import Parser
from sparkloom.tasks import TASKS
from sparkloom_protos.v1.models_pb2 import ModelInfo

TRAIN = "train a.csv --model org/bert --task text-classification"


@pytest.fixture(autouse=True)
def no_server(cli, monkeypatch):
    monkeypatch.delenv("SPARK_REMOTE", raising=False)
    monkeypatch.setattr(console, "connect", lambda remote: pytest.fail("it connected"))


def options_of(line):
    return train._options(build_parser().parse_args(shlex.split(line)))


@pytest.mark.parametrize(
    "command", ["", "train", "predict", "generate", "evaluate", "jobs", "models", "doctor"]
)
def test_the_examples_in_the_help_parse(cli, command):
    examples = cli(f"{command} --help").ok().out.partition("examples:\n")[2].replace("\\\n", "").splitlines()
    assert examples
    for example in examples:
        words = shlex.split(example.partition("sparkloom ")[2])
        assert "--help" in words or build_parser().parse_args(words).run


def test_every_option_of_train_and_of_each_task_has_a_flag(cli):
    text = " ".join(cli("train --help-all").ok().out.split())
    fields = {field.name for task in TASKS.values() for field in dataclasses.fields(task)}
    assert {name.replace("_", "-") for name in {*fields, *plans.TRAIN_OPTIONS}} - set(
        re.findall(r"--([\w-]+)", text)
    ) == {"token"}
    assert "--lr X The peak learning rate." in text
    assert "--max-grad-norm X Gradients are clipped to this norm." in text


def commands(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from commands(child)


def test_each_commands_help_fits_two_screens(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    for parser in commands(build_parser()):
        with pytest.raises(SystemExit):
            parser.parse_args(["--help"])
        shown = capsys.readouterr().out
        assert len(shown.splitlines()) <= 90, parser.prog
        assert shown == parser.format_help() or "--help-all" in shown


@pytest.mark.parametrize("task", TASKS)
def test_help_after_a_task_adds_that_tasks_flags(cli, monkeypatch, task):
    monkeypatch.setenv("COLUMNS", "100")
    usual, shown = (cli(f"train {flags} --help").ok().out for flags in ("", f"--task {task}"))
    flags = [set(re.findall(r"(?m)^  --([\w-]+)", text)) for text in (usual, shown)]
    assert flags[1] - flags[0] == {field.name.replace("_", "-") for field in dataclasses.fields(TASKS[task])}
    assert len(shown.splitlines()) <= 90 and f"[{task}" not in shown


def test_a_prompt_is_an_option_or_a_column_as_the_task_says():
    arguments = build_parser().parse_args(["predict", "m", "a.csv", "--prompt", "q"])

    def read_as(task, *columns):
        model = sl.Model(None, ModelInfo(task=plans.task_message(task), input_columns=columns))
        return inference.inputs_of(model, arguments, []), inference.options_for(model, arguments)

    assert read_as(sl.Seq2Seq(), "text") == ([("prompt", "q")], {})
    assert read_as(sl.Embedding(), "text") == ([("text", "text")], {"prompt": "q"})
    assert read_as(sl.Reranking(), "text", "text_pair")[1] == {"prompt": "q"}
    with pytest.raises(sl.PlanError, match="does not take --prompt"):
        read_as(sl.MaskedLM(), "text")


def test_flags_become_option_objects():
    options = options_of(
        f"""{TRAIN} --class-weights '{{"a": 2}}' --optimizer adam --betas 0.8,0.9 --strategy fedadam
        --outer-betas 0.5,0.6 --sync-every epoch --lora-r 4 --lora-target-modules q,v --no-shuffle
        --freeze 'a.*' --freeze '["b,c"]' --validation 0.2"""
    )
    assert options == {
        "task": sl.TextClassification(class_weights={"a": 2}),
        "optimizer": sl.Adam(betas=[0.8, 0.9]),
        "strategy": sl.FedAdam(betas=[0.5, 0.6], sync_every="epoch"),
        "lora": sl.LoRA(r=4, target_modules=["q", "v"]),
        "shuffle": False,
        "freeze": ["a.*", "b,c"],
        "validation": 0.2,
    }


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("trian", 2, "Did you mean 'train'?"),
        (f"{TRAIN} --batchsize 2", 2, "Did you mean '--batch-size'?"),
        (f"{TRAIN} --num_epochs=3", 2, "Did you mean '--epochs'?"),
        (f"{TRAIN} --epochs many", 2, "--epochs: invalid number"),
        (f"{TRAIN} --epochs 0", 2, "epochs must be above 0"),
        (f"{TRAIN} --validation 10", 2, "between 0 and 1"),
        (f"{TRAIN} --packing", 2, "--packing is for --task causal-lm or masked-lm, not text-classification"),
        (f"{TRAIN} --momentum 0.9", 2, "--momentum is for --optimizer sgd"),
        (f"{TRAIN} --detach", 2, "--detach needs a server"),
        (f"{TRAIN} --token-from-env NOT_SET_ANYWHERE", 2, "environment variable"),
        ("train a.csv --model org/bert --task text_classification", 2, "Did you mean 'text-classification'?"),
        ("train a.csv --model org/bert", 2, "needs --task"),
        ("train a.csv --model ./bert --task embedding", 2, "sparkloom models upload"),
        (TRAIN, 3, "There is no file 'a.csv'"),
        ("predict topics", 2, "needs a FILE"),
        ("predict topics a.csv -o out.doc", 2, "--output-format"),
        ("predict topics a.csv", 3, "There is no file 'a.csv'"),
        ("evaluate topics s3://corp/a.csv", 3, "--table 'parquet.`s3a:"),
        ("jobs watch 3f --timeout nan", 2, "invalid seconds"),
        ("models download topics out --format onx", 2, "Did you mean 'onnx'?"),
        ("jobs watch", 2, "required: ID"),
    ],
)
def test_a_mistake_takes_one_line_and_starts_no_server(cli, line, code, message):
    result = cli(line)
    assert (result.code, result.out, len(result.err.splitlines())) == (code, "", 1)
    assert message in result.err


@pytest.mark.slow
def test_a_server_that_does_not_answer():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = [
            sys.executable,
            "-m",
            "sparkloom",
            "jobs",
            f"--remote=sc://127.0.0.1:{closed.getsockname()[1]}",
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, len(result.stderr.splitlines())) == (6, 1)


def test_results_survive_a_terminal_that_is_only_ascii(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    console.show(Namespace(), None, "café")
    console.show(Namespace(json=True), "café", "")
    assert sys.stdout.buffer.getvalue().decode() == 'caf\\xe9\n"café"\n'


@pytest.mark.slow
def test_doctor_fails_with_a_remedy_when_no_server_answers(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = cli(f"doctor --json --remote=sc://127.0.0.1:{closed.getsockname()[1]}")
    failed = [check for check in json.loads(result.out) if not check["ok"]]
    assert (result.code, len(failed)) == (1, 1)
    assert "sparkloom serve" in failed[0]["detail"] + failed[0]["fix"]


def test_a_version_tells_a_shared_model_from_a_hub_id():
    names = ("topics", "ada/topics:2", "ada/topics:latest", "org/bert", "file:///models/bert")
    assert [model_flags.is_stored(name) for name in names] == [True, True, True, False, False]


def test_a_name_is_the_same_however_its_accents_are_written():
    assert options_of(f"{TRAIN} --name cafe\u0301")["name"] == "caf\xe9"


def test_serve_gets_its_arguments_unchanged():
    command = [sys.executable, "-m", "sparkloom", "serve", "--help"]
    assert "--print-conf" in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def test_a_plan_gives_the_same_options_from_any_folder(cli, monkeypatch):
    flags = f"{TRAIN} --validation b.csv --no-shuffle --freeze a,b --class-weights balanced --lr 1e-3"
    flags += " --text=-x --trust-remote-code"
    Path("plans").mkdir()
    cli(f"{flags} --save-plan plans/one.json").ok()
    assert json.loads(Path("plans/one.json").read_text())["file"] == "../a.csv"
    monkeypatch.chdir("plans")
    cli("train --plan one.json --lr 0.5 --save-plan ../two.json").ok()
    monkeypatch.chdir("..")
    cli(f"{flags} --lr 0.5 --save-plan three.json").ok()
    assert Path("two.json").read_text() == Path("three.json").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epocs": 1}', "Did you mean 'epochs'?"),
        ('{"shuffle": "no"}', "true or false"),
        ('{"workers": 1.5}', "invalid integer"),
        ('{"epochs": 1,}', "line 1"),
        ("[]", "must be an object"),
    ],
)
def test_a_wrong_plan_names_the_file_and_the_fault(cli, text, message):
    Path("plan.json").write_text(text)
    result = cli("train --plan plan.json")
    assert (result.code, "plan.json" in result.err, message in result.err) == (2, True, True)


def test_any_plan_is_taken_or_refused_without_a_crash(tmp_path):
    parser = Parser(add_help=False)
    train._add_plan_flags(parser)
    plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
    values = plain | st.lists(plain, max_size=3) | st.dictionaries(st.text(max_size=3), plain, max_size=2)

    @settings(max_examples=80, derandomize=True, database=None, deadline=None)
    @given(
        st.sampled_from(list(TASKS)),
        st.dictionaries(st.sampled_from(plan_files._keys(parser)), values, max_size=3),
    )
    def check(task, entries):
        (tmp_path / "plan.json").write_text(json.dumps({"model": "org/bert", "task": task, **entries}))
        assert main(["train", "--plan", "plan.json", "--save-plan", "again.json"]) in (0, 2)

    check()
