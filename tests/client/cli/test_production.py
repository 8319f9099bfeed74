import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.server.tasks.text.text_models import encoder
from tests.servers import until
from tests.topics import tiny_classifier


def test_a_model_is_promoted_called_scored_and_rolled_back(cli, loom, tmp_path, monkeypatch):
    for version in (1, 2):
        cli(f"models upload {tiny_classifier()} --name shipped").ok()
        assert cli(f"aliases set shipped:{version} live").ok().out == f"shipped@live is shipped:{version}.\n"
    cli("functions create cli_route shipped@live --details").ok()
    assert "cli_route" in cli("functions").ok().out and "shipped@live" in cli("aliases").ok().out
    assert cli("aliases rollback shipped@live --json").json()["version"] == 1
    assert [each["version"] for each in cli("aliases history shipped@live --json").json()] == [1, 2, 1]
    assert loom.spark.sql("SELECT cli_route('cat').model").head()[0] == "shipped:1"

    Path("rows.csv").write_text("ID;Body\n007;cat\n008;rome\n")
    job = cli(f"score shipped@live rows.csv --text body --key id --to {tmp_path}/a --json").json()
    scored = loom.spark.read.parquet(job["output"]).select("id", "prediction.model").collect()
    assert sorted(map(tuple, scored)) == [("007", "shipped:1"), ("008", "shipped:1")]
    loom.spark.createDataFrame([(1, "cat")], "id int, text string").createOrReplaceTempView("to_score")
    assert f"{tmp_path}/b" in cli(f"score shipped:2 --table to_score --key id --to {tmp_path}/b").ok().out
    assert "--overwrite" in cli(f"score shipped:2 --table to_score --key id --to {tmp_path}/b").err
    assert (
        "has ended: succeeded"
        in json.loads(cli(f"jobs logs {job['id']} -f --json").ok().out.splitlines()[-1])["text"]
    )
    assert job["id"] in cli("usage").ok().out
    until(lambda: "shipped:1" in cli("usage").ok().out.partition("truncated_rows")[2], 30)
    days = cli("usage --days 3 --json").json()[0]["days"]
    assert len(days) == 3 and days[0]["day"] in cli("usage --days 4").ok().out
    assert "from 1 to 366" in cli("usage --days 0").err

    assert "model.onnx" in [
        file.name
        for file in Path(
            cli("models download shipped@live out --format onnx --json").json()["folder"]
        ).iterdir()
    ]
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert (
        cli(f"models to-mlflow shipped --tracking-uri {(tmp_path / 'runs').as_uri()}").ok().out
        == "models:/shipped/1\n"
    )
    cli("functions drop cli_route").ok()
    cli("aliases drop shipped@live").ok()
    assert cli("models show shipped@live").code == 4


def test_what_would_lose_rows_or_break_an_alias_exits_with_an_error(cli, topics, tmp_path):
    Path("data").mkdir()
    Path("data/rows.jsonl").write_text('{"id": 1, "text": "cat"}\n')
    refused = cli(f"score topics data/rows.jsonl --key id --to {tmp_path}/data --overwrite")
    assert refused.code and "this job's input" in refused.err and Path("data/rows.jsonl").exists()
    pq.write_table(pa.table({"id": [1], "text": pa.nulls(1, pa.string())}), "nulls.parquet")
    failed = cli(f"score topics nulls.parquet --key id --to {tmp_path}/out")
    assert failed.code and "An input is null" in failed.err

    for folder in (tiny_classifier(), encoder()):
        cli(f"models upload {folder} --name forced").ok()
    cli("aliases set forced:1 live").ok()
    for command, version in (("set forced:2 live", 2), ("rollback forced@live", 1)):
        refused = cli(f"aliases {command}")
        assert refused.code and "--force" in refused.err
        assert cli(f"aliases {command} --force --json").json()["version"] == version
