import json
import subprocess
import sys

from tests.topics import tiny_encoder, topic_rows

MAIN_JOB = """
import json, sys
import sparkloom as sl

url, base, rows, folder = json.load(sys.stdin)
loom = sl.connect(url)
job = loom.train(base, rows, task=sl.TextClassification(), max_steps=2, workers=1)
job.wait(timeout=200).download(folder)
heavy = {"torch", "transformers", "sparkloom_server", "datasets"}
print(json.dumps(sorted(heavy & {name.partition(".")[0] for name in sys.modules})))
"""


def test_the_client_imports_neither_torch_nor_transformers_where_they_are_installed(server, tmp_path):
    given = json.dumps([server.url, tiny_encoder().as_uri(), topic_rows(12), str(tmp_path / "model")])
    result = subprocess.run(
        [sys.executable, "-c", MAIN_JOB], input=given, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == []
    assert (tmp_path / "model" / "model.safetensors").exists()
    assert "pandas" not in result.stderr


def test_importing_without_spark_says_what_to_install():
    program = "import sys; sys.modules['pyspark'] = None; import sparkloom"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "Install sparkloom[client]" in result.stderr.splitlines()[-1]
