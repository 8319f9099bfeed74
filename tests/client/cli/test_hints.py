import ast
import pickle
import re
from pathlib import Path

import pytest

import sparkloom as sl
from sparkloom.cli.console import HINTS, worded
from sparkloom_protos.errors import PYTHON_HINTS, from_wire, to_wire

ROOT = Path(__file__).parents[3]
# How release 0.1 finds an error in Spark's text.
RELEASED = re.compile(r"\[sparkloom:(\w+)\] (.*?)(?: \[/sparkloom\]|\Z)", re.DOTALL)


@pytest.mark.parametrize("kind", [sl.PlanError, sl.NotAllowedError])
@pytest.mark.parametrize(
    ("about", "python", "shell"),
    [
        ({"remedy": "list_jobs"}, "loom.jobs() lists yours.", "`sparkloom jobs` lists yours."),
        ({"option": "token"}, "Pass token=.", "Pass --token-from-env."),
        ({"option": "do_sample", "value": True}, "Pass do_sample=True.", "Pass --do-sample."),
        ({"option": "shuffle", "value": False}, "Pass shuffle=False.", "Pass --no-shuffle."),
        ({"option": "freeze", "value": "é[0]"}, "Pass freeze='é[0]'.", "Pass --freeze é[0]."),
    ],
)
def test_each_front_end_words_the_hint_however_the_error_travelled(kind, about, python, shell):
    problem = "No 'loom.jobs() {}'.\nSecond line."
    raised = kind(problem, **about)
    text = f"Job aborted: {to_wire(raised)}\n\tat Task.run"
    relayed = from_wire(to_wire(from_wire(text)))
    for error in (raised, relayed, pickle.loads(pickle.dumps(relayed))):
        assert (type(error), str(error), worded(error)) == (kind, f"{problem} {python}", f"{problem} {shell}")
    assert RELEASED.search(text).groups() == (kind.__name__, f"{problem} {python}")


@pytest.mark.parametrize(
    "ending",
    [
        "",
        " [/sparkloom]",
        " [/sparkloom] [hint:%5B%22",
        " [/sparkloom] [hint:7]",
        ' [/sparkloom] [hint:%5B"%20Do%20it.","","a_newer_remedy",null%5D]',
    ],
)
def test_without_a_known_hint_the_servers_words_are_shown_whole(ending):
    assert worded(from_wire(f"[sparkloom:PlanError] It failed. Do it.{ending}")) == "It failed. Do it."


def test_every_remedy_that_is_raised_has_words_in_both_front_ends():
    raised = {
        node.value.value
        for package in ("client", "server_plugin", "protos")
        for file in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.keyword) and node.arg == "remedy" and isinstance(node.value, ast.Constant)
    }
    assert {"attach_job", "upload_model"} <= raised <= HINTS.keys() == PYTHON_HINTS.keys()
