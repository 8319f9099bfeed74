"""`sparkloom mistakes`. The Python call is the reference."""

import shlex

import pandas as pd
import pytest

import sparkloom as sl
from sparkloom.cli import build_parser
from tests.comparing import near
from tests.server.tasks.cases import ZERO_SHOT
from tests.server.tasks.text.text_models import encoder

ROWS = pd.DataFrame(
    {
        "row": ["007", "8", "9", "10"],
        "Body Text": ["cat dog yes", "rome paris yes", "ada yes", "bob yes"],
        "team": ["animals", "people", None, "People"],
        "trained_on": list("abcd"),
    }
)


@pytest.mark.parametrize("source", ["rows.csv", "-", "--table cli_mistakes"])
def test_every_column_comes_back_in_the_order_of_the_call(cli, loom, topics, source):
    ROWS.to_csv("rows.csv", index=False)
    loom.spark.createDataFrame(ROWS).createOrReplaceTempView("cli_mistakes")
    with pytest.warns(sl.EvaluationWarning, match="1 of 4 rows were not judged"):
        expected = topics.mistakes(ROWS.drop(columns="trained_on"), text="Body Text", label="team").take(3)

    line = f"mistakes topics {source} --text body_text --label TEAM --top 3 --output-format jsonl"
    result = cli(line, stdin=ROWS.to_csv(index=False).encode())
    found = result.json_lines()
    assert list(found[0]) == [*ROWS.columns[:3], "input_trained_on", *expected[0].__fields__[3:]]
    assert [(row["row"], row["team"]) for row in found] == [(row.row, row.team) for row in expected]
    assert [row["mistake_score"] for row in found] == near([row.mistake_score for row in expected])
    assert (found[0]["row"], found[0]["suggested_label"], found[0]["input_trained_on"]) == (
        "8",
        "places",
        "b",
    )
    assert "1 of 4 rows were not judged" in result.err


def test_a_zero_shot_model_takes_its_labels(cli):
    line = f"mistakes {ZERO_SHOT.model().as_uri()} - --task zero-shot-classification --labels cat,ada"
    found = cli(line, stdin=b"text,label\nthe cat,cat\nthe cat,ada\n").csv()
    assert sum(float(row["mistake_score"]) for row in found) == near(1.0)
    assert found[0]["label"] != found[0]["suggested_label"] == found[1]["label"]


def test_refusals(cli, topics):
    ROWS.to_csv("rows.csv", index=False)
    for line, message in [
        ("topics rows.csv --top 0", "at least 1"),
        ("topics rows.csv --text body_text", "no column 'label'"),
        ("topics rows.csv --text-pair team", "names no text_pair"),
        (f"{encoder().as_uri()} rows.csv --task embedding", "cannot judge labels"),
    ]:
        result = cli(f"mistakes {line}")
        assert result.code and not result.out and message in result.err


def test_every_option_has_a_flag_and_the_examples_parse(cli):
    text = cli("mistakes --help-all").ok().out
    assert [
        name for name in sl.MistakeOptions.__annotations__ if f" --{name.replace('_', '-')}" not in text
    ] == []
    for example in text.partition("examples:\n")[2].splitlines():
        assert build_parser().parse_args(shlex.split(example)[1:]).run
