import json
from pathlib import Path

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
