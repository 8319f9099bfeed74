from pathlib import Path

import pandas as pd
import pytest

from tests.server.coordinator.cascade.sorting import Sorter, inputs, tickets
from tests.topics import tiny_encoder

SCORE = "score endpoint:big rows.csv --key id --template {text} --choices animals,people,a=b"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--recall people=0.9", "recall needs an agreement. Pass --agreement 0.95."),
        ("--student small", "student needs an agreement"),
        ("--agreement 95", "such as 0.95 for 95%"),
        ("--agreement 0.9 --recall people", "such as fraud=0.99"),
        ("--agreement 0.9 --recall 0.9", "such as fraud=0.99"),
        ("--agreement 0.9 --recall people=99%", "such as fraud=0.99"),
        ("--agreement 0.9 --recall people=0.9 --recall people=0.8", "names a class twice"),
        ("--agreement 0.9 --student ./small", "sparkloom models upload"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_file_is_read(cli, flags, said):
    result = cli(f"{SCORE} --to-table out {flags}")
    assert result.code == 2 and said in result.err


def test_the_flags_reach_the_job_and_each_command_shows_its_report(cli, loom, served, tmp_path):
    rows = [row | {"answer": row["answer"].replace("places", "a=b")} for row in tickets(900, noise=0)]
    Sorter(served, rows)
    pd.DataFrame(inputs(rows)).to_csv("rows.csv", index=False)
    flags = "--agreement 0.9 --confidence 0.8 --recall a=b=0.85 --recall people=0.7 --seed 0 --json"
    found = cli(f"{SCORE} {flags} --to {tmp_path}/from_shell --student", tiny_encoder().as_uri()).json()
    report = found["cascade"]
    assert (report["agreement"], report["confidence"]) == (0.9, 0.8)
    promised = {each["label"]: each["promised"] for each in report["classes"]}
    assert promised == {"animals": None, "people": 0.7, "a=b": 0.85}
    assert report["calls"] == len(served.calls) == 900 - report["spared_rows"] < 900
    assert cli(f"jobs show {found['id']} --json").json()["cascade"] == report
    for command in ("show", "watch"):
        assert repr(loom.job(found["id"]).report()) in cli(f"jobs {command} {found['id']}").ok().out
    cli(f"jobs plot {found['id']} -o cost.PNG").ok()
    assert Path("cost.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_training_job_is_plotted_too_and_a_wrong_name_is_refused(cli, topics_job):
    cli(f"jobs plot {topics_job.id} --output loss.svg").ok()
    assert "validation" in Path("loss.svg").read_text()
    for name, said in {"loss.csv": "End its name in .png", "missing/loss.png": "no folder"}.items():
        result = cli(f"jobs plot {topics_job.id} --output {name}")
        assert result.code == 2 and said in result.err
