"""The demo's work through "local", without what only Linux and x86 have. The JVM and gloo stay Linux's."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sparkloom_protos.errors import SetupError
from sparkloom_server.launch.shim import java
from tests.servers import quick_environment
from tests.topics import LABELS, tiny_encoder, topic_rows

PROGRAM = """
import json, sys
import sparkloom as sl

rows = json.load(sys.stdin)
with sl.connect("local") as loom:
    task, options = sl.TextClassification(), {"workers": 2, "batch_size": 8, "learning_rate": 5e-3}
    job = loom.train(sys.argv[1], rows, task=task, epochs=5, **options)
    model = job.wait(timeout=200, progress=False)
    labels = [each["label"] for each in model.predict(["cat dog", "ada bob", "rome paris"])]
    print(json.dumps([labels, model.evaluate(rows)["accuracy"], job.history()[-1]["exchange"]]))
"""
# As in /var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T, where /var is a link.
TMPDIR_BYTES = 48


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, every test shows this")
def test_a_job_trains_and_its_model_predicts(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (private := Path(folder, "private")).mkdir()
        (temporary := Path(f"{folder}/".ljust(TMPDIR_BYTES, "T"))).symlink_to(private)
        python_path = [Path(__file__).with_name("like_a_mac"), os.environ.get("PYTHONPATH")]
        environment = {
            "PYTHONPATH": os.pathsep.join(str(each) for each in python_path if each),
            "TMPDIR": f"{temporary}/",
            "SPARKLOOM_STORE": str(temporary / "Application Support" / "store"),
            **quick_environment(tmp_path / "conf"),
            "LIKE_A_MAC_LOG": str(log := tmp_path / "imported_torch"),
        }
        command = [sys.executable, "-c", PROGRAM, tiny_encoder().as_uri()]
        result = subprocess.run(
            command,
            input=json.dumps(topic_rows(240)),
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    labels, accuracy, exchange = json.loads(result.stdout)
    assert (labels, exchange) == (list(LABELS), "gang") and accuracy > 0.9
    # Spark's own daemon, and no model process: both of ours fork after importing torch.
    assert "pyspark.daemon" in log.read_text() and "model_process" not in log.read_text()


def test_the_java_that_a_mac_comes_with_counts_as_none(tmp_path, monkeypatch):
    (stub := tmp_path / "java").write_text("#!/bin/sh\necho 'Unable to locate a Java Runtime.' >&2\nexit 1\n")
    stub.chmod(0o755)
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"fails \(Unable to locate a Java Runtime.*--cask temurin"):
        java()
