"""What editors, type checkers and `help()` know of the options, and that it agrees with the protocol."""

import dataclasses
import importlib.util
import inspect
import json
import pydoc
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

import sparkloom as sl
from sparkloom import ml
from sparkloom.inference_options import ColumnOptions
from sparkloom.options.descriptions import described
from sparkloom.tasks import TASKS
from sparkloom.training_options import Hooks, ModelChanges, Settings
from sparkloom_protos import rules
from sparkloom_protos.v1 import inference_pb2, training_pb2, user_code_pb2

SCRIPT = Path(__file__).with_name("typed_script.py")
ROOT = Path(__file__).parents[2]
SOURCES = [str(ROOT / "client"), str(ROOT / "protos")]
WRONG = {number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if line.endswith("# wrong")}
CLASSES = [*TASKS.values(), *sl.Optimizer._kinds().values(), *sl.Strategy._kinds().values(), sl.LoRA]
MESSAGES = {
    Settings: training_pb2.TrainingOptions,
    ModelChanges: training_pb2.ModelOptions,
    Hooks: user_code_pb2.Hooks,
    sl.PredictOptions: inference_pb2.InferenceOptions,
    # A custom task's functions and columns take other forms in its message.
    **{each: each._message_type for each in CLASSES if each is not sl.CustomTask},
}
# The client has these under another name, or leaves them to the server.
NOT_OPTIONS = {
    Settings: {"validation_fraction"},
    sl.ImageClassification: {"problem_type"},
    sl.Embedding: {"more_negatives"},
    sl.ProbeClassification: {"embedding", "image_embedding", "more_texts"},
}
# Stored tasks hold one value here, so the rest of a list goes into another field.
CONTINUED = {(sl.Embedding, "negative"): "more_negatives"}
MYPY_CONFIG = f"""
[mypy]
mypy_path = {",".join(SOURCES)}
cache_dir = {ROOT / ".mypy_cache" / "user"}
follow_imports = silent
ignore_missing_imports = true
# The script uses none of their types, which take a minute to read.
[mypy-torch.*,numpy.*,matplotlib.*,mlflow.*,pydantic.*,sklearn.*,scipy.*,IPython.*,pyarrow.*,pyspark.pandas.*]
follow_imports = skip
follow_imports_for_stubs = true
"""


@pytest.mark.slow
def test_mypy_finds_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini", SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    errors = re.findall(r"typed_script.py:(\d+): error: (.{0,200})", result.stdout)
    assert {int(number) for number, _ in errors} == WRONG, (errors, result.stderr)


@pytest.mark.slow
def test_pyright_finds_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / SCRIPT.name).write_text(SCRIPT.read_text())
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": SOURCES}))
    # The copy in its wheel. The `pyright` command would first ask PyPI for the newest version.
    program = Path(importlib.util.find_spec("pyright").origin).with_name("dist") / "index.js"
    command = ["node", program, "--outputjson", "--pythonpath", sys.executable]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    found = json.loads(result.stdout)["generalDiagnostics"]
    errors = [(each["range"]["start"]["line"] + 1, each["message"][:200]) for each in found]
    assert {number for number, _ in errors} == WRONG, errors


def members(annotation):
    """A union's types, and those of a list's items."""
    if get_origin(annotation) is Literal or not get_args(annotation):
        return [annotation]
    return [member for each in get_args(annotation) if not isinstance(each, list) for member in members(each)]


@pytest.mark.parametrize("options", MESSAGES, ids=lambda options: options.__name__)
def test_the_types_agree_with_the_protocol(options):
    message = MESSAGES[options].DESCRIPTOR
    types = {name: each for name, each in get_type_hints(options).items() if not name.startswith("_")}
    assert set(types) == set(message.fields_by_name) - NOT_OPTIONS.get(options, set())
    for name, annotation in types.items():
        field, kinds = message.fields_by_name[name], members(annotation)
        literals = {value for each in kinds if get_origin(each) is Literal for value in get_args(each)}
        choices = rules.CHOICES.get(f"{message.name}.{name}") or rules.CHOICES.get(name, ())
        assert literals - {"epoch", "balanced"} == set(choices), name
        outermost = {get_origin(each) for each in (annotation, *get_args(annotation))}
        rest = message.fields_by_name[CONTINUED.get((options, name), name)]
        assert bool(outermost & {Sequence, tuple}) == rest.is_repeated, name
        scalar = {
            field.TYPE_BOOL: bool,
            field.TYPE_DOUBLE: float,
            field.TYPE_UINT32: int,
            field.TYPE_UINT64: int,
        }
        if field.type in scalar:
            assert kinds[0] is scalar[field.type], name
        else:
            assert kinds[0] not in scalar.values(), name


def test_evaluate_has_a_key_for_each_column_of_a_task():
    assert set(ColumnOptions.__annotations__) == {role for task in TASKS.values() for role in task._roles()}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((each, sl.TrainOptions) for each in (sl.Loom.train, sl.Loom.sweep, ml.Estimator.__init__)),
        *((each, sl.PredictOptions) for each in (sl.Loom.create_function, sl.Model.__call__)),
        (sl.Loom.score, sl.CascadeOptions),
        *(
            (getattr(sl.Model, name), sl.PredictOptions)
            for name in ("predict", "transform", "generate", "register")
        ),
        (sl.Model.evaluate, sl.EvaluateOptions),
    ],
    ids=lambda each: each.__name__,
)
def test_help_and_the_signature_show_each_option(method, options):
    text = " ".join(pydoc.render_doc(method, renderer=pydoc.plaintext).split())
    assert set(described(options)) == set(options.__annotations__) < set(inspect.signature(method).parameters)
    for name, description in described(options).items():
        assert re.search(rf" {name} \(.*?\): {re.escape(description)}", text), name


def test_each_option_has_a_description_of_its_own():
    for options in (ml.EstimatorOptions, sl.PredictOptions, sl.CascadeOptions):
        texts = list(described(options).values())
        assert len(set(texts)) == len(texts)
        assert not {each.__doc__ for each in (options, *options.__orig_bases__, *MESSAGES)} & set(texts)
    assert "Passes over the data" in ml.Estimator.epochs.doc
    for each in CLASSES:
        texts = {name for base in (*each.__mro__, sl.FedAvg) for name in described(base)}
        assert {field.name for field in dataclasses.fields(each)} <= texts, each


def test_each_public_name_has_a_docstring():
    for value in (getattr(module, name) for module in (sl, ml) for name in module.__all__):
        ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("sparkloom.")]
        public = [each for base in ours for name, each in vars(base).items() if not name.startswith("_")]
        for each in (value, *public):
            assert each.__doc__ or not (callable(each) or isinstance(each, property)), each
