"""Tasks, and teachers, whose files or flags are their own."""

import json
from pathlib import Path

import pytest

from tests.server.tasks.audio.recordings import spoken_rows, tiny_ctc
from tests.server.tasks.text.test_zero_shot_classification import nli
from tests.server.tasks.text.text_models import causal
from tests.topics import tiny_encoder


def train(cli, flags, folder):
    cli(f"train {flags} --workers 1 --max-steps 2 --model", folder.as_uri()).ok()


def test_zero_shot(cli):
    Path("rows.csv").write_text("text,label\nthe cat,cat\nin rome,rome\n")
    task = "--task zero-shot-classification --labels cat,rome"
    rows = (
        cli(f"predict {nli().as_uri()} rows.csv {task} --output found.csv").ok()
        and Path("found.csv").read_text()
    )
    assert len(rows.splitlines()) == 3
    assert set(cli(f"evaluate {nli().as_uri()} rows.csv {task} --json").json()["metrics"]) > {"accuracy"}


def test_reranking_reads_yes_and_no(cli):
    Path("words.csv").write_text("text;text_pair;label\ncat;the cat;Yes\ncat;rome;NO\n")
    Path("numbers.csv").write_text("text,text_pair,label\ncat,the cat,1\ncat,rome,0\n")
    train(cli, "words.csv --task reranking --name cli-reranker", tiny_encoder())
    words, numbers = (cli(f"evaluate cli-reranker {name}.csv --json").json() for name in ("words", "numbers"))
    assert words["metrics"] == pytest.approx(numbers["metrics"])
    assert all(
        0 < float(row["prediction_score"]) < 1 for row in cli("predict cli-reranker numbers.csv").csv()
    )


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_a_prompt_is_put_before_the_text(cli, task):
    Path("plain.csv").write_text("text,text_pair,label\ncat,the cat,1\ncat,rome,0\n")
    Path("prefixed.csv").write_text("text,text_pair,label\nin cat,the cat,1\nin cat,rome,0\n")
    train(cli, f"plain.csv --task {task} --name cli-prompted-{task}", tiny_encoder())

    def predictions(file, *flags):
        rows = cli(f"predict cli-prompted-{task} {file} --json", *flags).json_lines()
        return [row["prediction"] for row in rows]

    assert (
        predictions("plain.csv", "--prompt", "in ") == predictions("prefixed.csv") != predictions("plain.csv")
    )


def test_squads_format(cli):
    questions = [
        {"id": "1", "question": "in", "answers": [{"text": "rome", "answer_start": 13}]},
        {"id": "2", "question": "on", "answers": [], "is_impossible": True},
    ]
    article = {"title": "Ada", "paragraphs": [{"context": "ada lives in rome", "qas": questions}]}
    Path("squad.json").write_text(json.dumps({"version": "v2.0", "data": [article]}))
    flags = "squad.json --task question-answering --answer-start answer_start --name cli-reader"
    train(cli, flags, tiny_encoder())
    counts = cli("evaluate cli-reader squad.json --json").json()["counts"]
    assert (counts["rows"], counts.get("skipped_rows", 0)) == (2, 0)
    assert [row["id"] for row in cli("predict cli-reader squad.json").json_lines()] == ["1", "2"]
    del questions[1]["question"]
    Path("squad.json").write_text(json.dumps({"data": [article]}))
    assert "article 1: this is not SQuAD's format" in cli("predict cli-reader squad.json").err


def test_recordings_in_a_folder_or_named_in_a_table(cli):
    Path("calls").mkdir()
    for number, row in enumerate(spoken_rows(2, 0)):
        Path(f"calls/{number}.WAV").write_bytes(row["sound"])
    Path("said.csv").write_text("audio,label\ncalls/0.WAV,a\ncalls/1.WAV,b\n")
    train(cli, "said.csv --task speech-recognition --name cli-listener", tiny_ctc())
    in_folder, in_table = (cli(f"predict cli-listener {name}").csv() for name in ("calls", "said.csv"))
    assert [row["prediction_text"] for row in in_folder] == [row["prediction_text"] for row in in_table]
    assert [row["audio"] for row in in_folder] == ["0.WAV", "1.WAV"]
    assert set(cli("evaluate cli-listener said.csv --json").json()["metrics"]) == {"wer", "cer", "loss"}


def test_preferences(cli):
    Path("pairs.csv").write_text("prompt,chosen,rejected\nthe cat,yes,no\nada,yes,no\n")
    train(cli, "pairs.csv --task preference --chat --name cli-polite", causal())
    assert set(cli("evaluate cli-polite pairs.csv --json").json()["metrics"]) == {"accuracy", "margin"}
    assert len(cli("generate cli-polite pairs.csv --max-new-tokens 3").csv()) == 2


def test_a_teacher(cli, loom, topics):
    Path("rows.csv").write_text("text\ncat dog\nparis rome\nada bob\n")
    flags = f"rows.csv --task text-classification --name cli-student --teacher {topics.name}"
    train(cli, flags, tiny_encoder())
    assert loom.model("cli-student").labels == topics.labels
