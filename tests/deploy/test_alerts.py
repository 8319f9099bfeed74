"""deploy/alerts.yml, under Prometheus's own promtool. Series have a sample a minute."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.deploy.image import ROOT

RULES = ROOT / "deploy" / "alerts.yml"
PROMTOOL = shutil.which("promtool", path=ROOT / ".venv-promtool" / "usr" / "bin") or shutil.which("promtool")
pytestmark = pytest.mark.skipif(not PROMTOOL, reason="needs promtool: scripts/install_promtool.sh")

MODEL = 'tenant="ada",model="router:2",source="query"'
RUNNING = {"sparkloom_slots{}": "2x60"}


def ended(**statuses):
    name = 'sparkloom_jobs_ended_last_hour{{tenant="{0}",status="{0}"}}'
    return {name.format(status): f"{count}x60" for status, count in statuses.items()}


def rows(kind, every, bad, others=RUNNING):
    names = (f"sparkloom_prediction_{each}_total{{{MODEL}}}" for each in ("rows", f"{kind}_rows"))
    return others | dict(zip(names, (every, bad), strict=True))


def row_cases(alert, kind):
    restarted = {"sparkloom_slots{}": "2x15 stale _x7 2x30"}
    return {
        f"{kind}: many": (alert, True, rows(kind, "0+100x60", "0+30x60")),
        f"{kind}: few": (alert, False, rows(kind, "0+100x60", "0+1x60")),
        f"{kind}: of too few rows": (alert, False, rows(kind, "0+2x60", "0+2x60")),
        f"{kind}: a new model's only query": (alert, True, rows(kind, "_x32 500x20", "_x32 400x20")),
        f"{kind}: long ago": (alert, False, rows(kind, "500x60", "400x60")),
        f"{kind}: before scraping began": (
            alert,
            False,
            rows(kind, "_x32 500x20", "_x32 400x20", {"sparkloom_slots{}": "_x32 2x20"}),
        ),
        f"{kind}: before a restart": (
            alert,
            False,
            rows(kind, "500x15 stale _x7 500x30", "400x15 stale _x7 400x30", restarted),
        ),
    }


# The alert, whether it fires in the 39th minute, and the series.
CASES = {
    "down": ("Down", True, {"up{}": "1x30 0x30"}),
    "gone": ("Down", True, {"up{}": "1x30 stale"}),
    "restarted": ("Down", False, {"up{}": "1x35 0x2 1x20"}),
    "unhealthy": ("Unhealthy", True, {"sparkloom_healthy{}": "1x30 0x30"}),
    "starting": ("Unhealthy", False, {"sparkloom_healthy{}": "1x37 0x20"}),
    "no slots": ("NoSlots", True, {"sparkloom_slots{}": "0x60", 'sparkloom_jobs{status="queued"}': "1x60"}),
    "idle": ("NoSlots", False, {"sparkloom_slots{}": "0x60", 'sparkloom_jobs{status="failed"}': "1x60"}),
    "busy": ("NoSlots", False, RUNNING | {'sparkloom_jobs{status="queued"}': "1x60"}),
    "long wait": ("LongQueue", True, {"sparkloom_queue_wait_seconds{}": "3000+60x60"}),
    "short wait": ("LongQueue", False, {"sparkloom_queue_wait_seconds{}": "0+60x60"}),
    "all jobs fail": ("JobsFailing", True, ended(failed=3, cancelled=9)),
    "one job fails": ("JobsFailing", False, ended(failed=1)),
    "most jobs succeed": ("JobsFailing", False, ended(failed=3, succeeded=9)),
    "first faults": ("CallsFailing", True, {"sparkloom_call_faults_total{}": "0x30 3x30"}),
    "faults before a restart": ("CallsFailing", False, {"sparkloom_call_faults_total{}": "9x30 0x30"}),
    **row_cases("RowsFailing", "failed"),
    **row_cases("RowsCut", "truncated"),
}


def promtool(*arguments):
    done = subprocess.run([PROMTOOL, *arguments], capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_are_valid_and_each_is_tried_both_ways():
    promtool("check", "rules", "--lint-fatal", RULES)
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    alerts = [rule["alert"] for rule in group["rules"] if "alert" in rule]
    tried = {(f"Sparkloom{alert}", fires) for alert, fires, _ in CASES.values()}
    assert tried == {(alert, fires) for alert in alerts for fires in (True, False)}


@pytest.mark.parametrize("case", CASES)
def test_an_alert_fires_only_when_it_should(case, tmp_path):
    alert, fires, series = CASES[case]
    scraped = [
        {"series": name.replace("{", '{job="sparkloom",instance="a:9464",'), "values": values}
        for name, values in series.items()
    ]
    check = {
        "expr": f'count(ALERTS{{alertname="Sparkloom{alert}",alertstate="firing"}}) or vector(0)',
        "eval_time": "39m",
        "exp_samples": [{"labels": "{}", "value": int(fires)}],
    }
    test = {"interval": "1m", "input_series": scraped, "promql_expr_test": [check]}
    (file := tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", file)
