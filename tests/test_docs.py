"""The manual's samples run or type-check, its commands parse, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest

import sparkloom as sl
from sparkloom import cli
from sparkloom_server import __main__ as server_cli
from tests.served import saying
from tests.server.tasks.text.text_models import causal
from tests.topics import tiny_encoder, topic_rows

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
# The tests of confinement run these three.
FIRST_HOUR, PRODUCTION, FUNCTIONS = DOCS / "first-hour.md", DOCS / "production.md", DOCS / "functions.md"
# The other guides go on from this one.
TRAINING = DOCS / "training.md"
# test_receipts_guide.py runs it.
RECEIPTS = DOCS / "receipts.md"
# test_search_guides.py runs these two.
SEARCH, MATCHING = DOCS / "search.md", DOCS / "matching.md"
# It has its own rows, and its own test below.
DISTILLATION = DOCS / "distillation.md"
RUN_ELSEWHERE = (FIRST_HOUR, PRODUCTION, FUNCTIONS, TRAINING, RECEIPTS, SEARCH, MATCHING, DISTILLATION)
TEAMS = dict(pd.read_csv(ROOT / "examples/demo_messages.csv").itertuples(index=False))

# What a sample may use without making it.
FREE_NAMES = """
import pyspark.sql
import sparkloom as sl

loom: sl.Loom
model: sl.Model
job: sl.Job
task: sl.Task
base: str
labelled = small_model = base
tickets: pyspark.sql.DataFrame
news = chats = pairs = training = held_out = tickets
"""


def samples_of(page):
    return [sample for sample, _ in steps_of(page)]


def steps_of(page, language="python"):
    """Each sample fenced as `language`, with the output that is shown right after it, or "" if none is."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def without_numbers(text):
    """They vary with the CPU's rounding, and with what other tests have stored."""
    return re.sub(r"\d+(\.\d+)?(e-\d+)?", "<number>", text).rstrip()


def run_page(page, names, comparable=without_numbers):
    loom = names["loom"]
    before = {job.id for job in loom.jobs()}
    for sample, shown in steps_of(page):
        with redirect_stdout(StringIO()) as printed:
            exec(compile(sample, page.name, "exec"), names)
        if shown:
            assert comparable(printed.getvalue()) == comparable(shown)
    assert {job.status for job in loom.jobs() if job.id not in before} <= {"succeeded"}


def as_a_large_model(call):
    """It knows each of the demo's messages."""
    team = TEAMS[call.text.partition("\n")[2]]
    return saying(
        call, json.dumps({"subject": team, "urgent": False} if "JSON" in call.text else {"answer": team})
    )


@pytest.fixture(scope="module")
def after_training(loom):
    """The names of a reader who has followed the guide to training."""
    tickets = loom.spark.createDataFrame(pd.read_csv(ROOT / "examples/demo_messages.csv"))
    news = loom.spark.createDataFrame([tuple(row.values()) for row in topic_rows(30)], ["body", "topic"])
    names = {"sl": sl, "loom": loom, "tickets": tickets, "news": news, "__name__": "__main__"}
    run_page(TRAINING, names)
    return names


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if samples_of(page) and page not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_samples_run_and_print_what_is_shown(page, loom, after_training, served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    served.answer = as_a_large_model
    run_page(
        page, after_training | {"labelled": tmp_path / "labelled", "small_model": causal("llama").as_uri()}
    )


def test_the_recipe_for_fewer_calls_runs_and_prints_what_is_shown(loom, served, monkeypatch):
    sections = {"cat": "World", "ada": "Sports", "paris": "Business", "ran": "Sci/Tech"}
    served.answer = lambda call: saying(call, json.dumps({"answer": sections[call.text.split()[-2]]}))
    rows = [(number, f"{word} {word} {number}") for number, word in enumerate(sorted([*sections] * 300))]
    # In place of the default student, which is a real model.
    monkeypatch.setattr(loom, "score", partial(loom.score, student=tiny_encoder().as_uri(), seed=0))
    names = {"sl": sl, "loom": loom, "news": loom.spark.createDataFrame(rows, ["id", "body"])}

    def in_any_order(text):
        """The worst class comes first, and a column is as wide as its numbers."""
        return sorted(line.split() for line in without_numbers(text.replace(",", "")).splitlines())

    run_page(DISTILLATION, names, in_any_order)
    assert len(served.calls) < 2 * len(rows)  # Without a student, it would be three times.


def as_module(text):
    """A page's samples on their own lines. Each is a function inside the last, so it sees earlier names."""
    lines, depth, inside = [], 0, False
    for line in text.splitlines():
        if line in ("```py", "```python"):
            lines.append(" " * depth + "def _() -> None:")
            depth, inside = depth + 1, True
        else:
            inside = inside and line != "```"
            lines.append(" " * depth + line if inside else "")
    return "\n".join(["from free_names import *", *lines[1:]])


def test_samples_type_check_and_wrong_ones_do_not(tmp_path):
    # The samples of a new task are parts of the source, and have a test of their own.
    texts = {page.stem: page.read_text() for page in PAGES if page.name != "adding-a-task.md"}
    planted = {
        "wrong_name": ("training", "early_stopping_patience=3", "early_stoping_patience=3"),
        "wrong_type": ("training", "epochs=3, batch_size=16", 'epochs="three", batch_size=16'),
        "wrong_option": ("prompts", "llm.generate(ask, choices=", "llm.generate(ask, options="),
        "wrong_method": ("export", "model.to_mlflow(", "model.to_ml_flow("),
    }
    texts |= {name: texts[page].replace(right, wrong) for name, (page, right, wrong) in planted.items()}
    for name, text in texts.items():
        (tmp_path / f"page_{name.replace('-', '_')}.py").write_text(as_module(text))
    (tmp_path / "free_names.py").write_text(FREE_NAMES)
    # Without site packages, since reading torch and pyspark would take mypy a minute.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT / 'client'}, {ROOT / 'protos'}\nno_site_packages = true\n"
        "ignore_missing_imports = true\nfollow_imports = silent\ncheck_untyped_defs = true\n"
    )
    run = subprocess.run([sys.executable, "-m", "mypy", "."], cwd=tmp_path, capture_output=True, text=True)
    faulty = set(re.findall(r"(?m)^(?:page_)?(\w+)\.py:\d+: error", run.stdout))
    assert faulty == set(planted), run.stdout + run.stderr


def commands_of(page):
    """The arguments of each `sparkloom` command, in a shell sample or quoted whole in the text."""
    text = page.read_text()
    shell = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", text)).replace("\\\n", " ")
    found = re.findall(r"(?m)(?:^|\| |\$\()sparkloom ([^|>)\n]*)", shell)
    found += re.findall(r"`sparkloom ([a-z]+ [^`\n]+)`", text)
    return [shlex.split(command, comments=True) for command in found]


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_commands_parse(page):
    for arguments in commands_of(page):
        parser = server_cli.build_parser() if arguments[0] in cli._ON_THE_SERVER else cli.build_parser()
        try:
            parser.parse_args(arguments)
        except SystemExit as stop:
            assert stop.code == 0, arguments  # It asked for help.


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        if target.startswith("reference/") and page.name in ("index.md", "SUMMARY.md"):
            continue  # `make docs` generates these pages, and checks the links to them.
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_sample_is_closed():
    for page in PAGES:
        fences = re.findall(r"(?m)^```(.*)", page.read_text())
        assert len(fences) % 2 == 0 and not any(fences[1::2]), page.name


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (DOCS / "SUMMARY.md").read_text())
    assert sorted([*listed, "SUMMARY.md"]) == sorted(page.name for page in DOCS.glob("*.md"))


def test_the_architecture_page_lists_every_folder_of_the_source():
    listing = re.search(r"(?s)## The folders\n\n```\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    listed, parents = set(), [ROOT]
    for indent, name in re.findall(r"(?m)^( *)(\S+)", listing[1]):
        depth = len(indent) // 2
        parents[depth + 1 :] = [parents[depth] / name]
        listed.add(parents[-1])
    packages = {
        file.parent
        for top in ("client", "protos", "server_plugin")
        for file in (ROOT / top).rglob("__init__.py")
    }
    assert listed == packages | {ROOT / "server_plugin/jvm"}
