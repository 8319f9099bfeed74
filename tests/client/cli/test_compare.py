import json

import pandas as pd
import pytest

from tests.routers import router, tickets, weak_router


@pytest.fixture
def held_out(loom, cli):
    rows = pd.DataFrame(tickets(90)).rename(columns={"text": "body"})
    rows.to_csv("held.csv", index=False)
    loom.spark.createDataFrame(rows).createOrReplaceTempView("cli_held_out")


def test_a_scheduler_compares_promotes_and_reads_why(loom, cli, held_out):
    for folder in (weak_router(), weak_router(), router()):
        loom.upload(folder, name="cli-router", progress=False)
    found = cli("compare cli-router:1,cli-router:3 held.csv --text body --by region --json").json()
    assert (found["figures"][1]["value"], found["figures"][1]["verdict"]) == (1, "better")
    assert [each["value"] for each in found["slices"]][-2:] == ["north", None]
    sliced = cli("evaluate cli-router:3 --table cli_held_out --text body --by label --json").json()["slices"]
    assert [each["counts"]["rows"] for each in sliced] == [30, 30, 30]

    cli("aliases set cli-router:1 live").ok()
    assert "--if-better-on" in cli("aliases set cli-router:2 live --metric f1").err
    refused = cli("aliases set cli-router:2 live --if-better-on held.csv --text body --json")
    assert refused.code == 11 and "95% interval" in refused.err
    assert json.loads(refused.out)["comparison"]["figures"][1]["difference"] == 0
    promoted = cli(
        "aliases set cli-router:3 live --if-better-on-table cli_held_out --text body --note week-12"
    )
    assert promoted.ok().out.endswith("cli-router@live is cli-router:3.\n")
    cli("aliases rollback cli-router@live --note complaints").ok()
    *_, up, down = cli("aliases history cli-router@live").ok().out.splitlines()
    assert "week-12" in up and "accuracy 1 on 90 rows" in up and "complaints" in down

    kept = cli("results cli-router:3 --json").json()
    assert [each["kind"] for each in kept] == ["comparison", "evaluation", "comparison"]
    assert {each["fingerprint"] for each in kept} == {found["fingerprint"]}
    assert "by label" in cli("results cli-router:3").ok().out
