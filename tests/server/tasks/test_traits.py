"""The server asks a task for its traits, and never which task it is."""

import ast
import re
from pathlib import Path

import pytest

import sparkloom_server
from sparkloom_protos.v1.tasks_pb2 import Task

NAMES = {
    name
    for field in Task.DESCRIPTOR.fields
    for name in (field.name, field.name.replace("_", "-"), field.message_type.name)
}
CLASSES = re.compile(rf"\b({'|'.join(NAMES)}|\w+Task)\b")


def asks_which_task(node):
    match node:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            # torch has an Embedding too.
            return bool(CLASSES.search(ast.unparse(classes).replace("nn.Embedding", "")))
        case ast.Compare() | ast.MatchValue() | ast.Call(func=ast.Attribute(attr="HasField")):
            return any(isinstance(each, ast.Constant) and each.value in NAMES for each in ast.walk(node))
    return False


def questions_in(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if asks_which_task(node)]


@pytest.mark.parametrize(
    "line",
    [
        'kind_of(task) != "custom_task"',
        'task.spec.DESCRIPTOR.name in ("CausalLM", "Seq2Seq")',
        'plan.task.HasField("embedding")',
        "isinstance(task, HeadTask | int)",
        "isinstance(spec, text_tasks_pb2.Embedding)",
    ],
)
def test_such_a_question_is_found(line):
    assert questions_in(line)


def test_the_server_asks_none():
    # A migration reads the records of one release, whose tasks are known.
    files = [each for each in Path(*sparkloom_server.__path__).rglob("*.py") if "migration" not in each.parts]
    assert len(files) > 100
    assert [(file.name, line) for file in files for line in questions_in(file.read_text())] == []
