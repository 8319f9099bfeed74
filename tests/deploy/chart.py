"""The Helm chart, installed into a real control plane. Run: make test-kubernetes"""

import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest
import yaml

from tests.deploy.kubernetes import API, POD_IP, ROOT, Node, control_plane
from tests.servers import StockServer, running, until
from tests.topics import LABELS, tiny_encoder

CHART = ROOT / "deploy" / "chart"
# In a process of its own, since gRPC reads its trusted certificates once.
USER = """
import sys
import sparkloom as sl
from tests.topics import topic_rows

with sl.connect(sys.argv[1]) as loom:
    if sys.argv[2:]:
        base = loom.upload(sys.argv[2], name="base", progress=False)
        options = dict(name="topics", workers=2, epochs=4, batch_size=8, learning_rate=5e-3)
        loom.train(base, topic_rows(240), task=sl.TextClassification(), **options).wait(progress=False)
    texts = loom.spark.createDataFrame([("cat dog",), ("ada bob",), ("rome paris",)], "text string")
    print(*(row.label for row in loom.model("topics").transform(texts).select("prediction.label").collect()))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


def install(cluster, namespace, values, **secrets):
    """Into a namespace that admits only pods of the strictest standard."""
    inside = f"--namespace={namespace}"
    cluster.run("kubectl", "create", "namespace", namespace)
    cluster.run("kubectl", "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    files = (f"--cert={cluster.certificate}", f"--key={cluster.key}")
    cluster.run("kubectl", "create", "secret", "tls", "tls", inside, *files)
    for name, entry in secrets.items():
        cluster.run("kubectl", "create", "secret", "generic", name.lower(), inside, f"--from-literal={entry}")
    values = {"image": "sparkloom", "secrets": {name: name.lower() for name in ("tls", *secrets)}, **values}
    (cluster.folder / "values.json").write_text(json.dumps(values))
    cluster.run("helm", "install", "loom", CHART, inside, f"--values={cluster.folder}/values.json")


def ready_pod(node):
    def ready():
        for pod in node.pods("--selector=app.kubernetes.io/instance=loom"):
            container = pod["spec"]["containers"][0]
            probe = container["readinessProbe"]["httpGet"]
            port = next(each["containerPort"] for each in container["ports"] if each["name"] == probe["port"])
            with suppress(OSError), urllib.request.urlopen(f"http://{POD_IP}:{port}{probe['path']}"):
                return pod
        return None

    return until(ready, 200)


def url_for_ada(cluster, node):
    create = ("sparkloom", "tokens", "create", "ada", "--config", "/etc/sparkloom/sparkloom.conf")
    token = next(
        word for word in node.execute(ready_pod(node), *create).split() if word.startswith("sparkloom_")
    )
    port = cluster.get("service", "loom", f"--namespace={node.folder.name}")["spec"]["ports"][0]["targetPort"]
    return f"sc://{POD_IP}:{port}/;use_ssl=true;token={token}"


def labels_for(cluster, *arguments):
    environment = {**os.environ, "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(cluster.certificate)}
    command = [sys.executable, "-c", USER, *arguments]
    return subprocess.check_output(command, env=environment, cwd=ROOT, text=True, timeout=300).split()


def test_a_server_trains_on_its_own_pods_and_its_store_outlives_it(cluster):
    executors = {"cores": 1, "memory": "600m"}
    values = {"conf": {"spark.master": f"k8s://{API}"}, "executors": executors}
    install(cluster, "server", values, environment="OMP_NUM_THREADS=1")
    with Node(cluster, "server") as node:
        url = url_for_ada(cluster, node)
        assert labels_for(cluster, url, tiny_encoder()) == list(LABELS)
        first = node.pods("--selector=spark-role=executor")
        assert [pod["spec"]["serviceAccountName"] for pod in first] == ["loom-executor"] * 2
        policy = cluster.get("networkpolicy", "loom-executor", "--namespace=server")["spec"]
        guarded = policy["podSelector"]["matchLabels"].items()
        assert all(guarded <= pod["metadata"]["labels"].items() for pod in first)
        assert not any("projected" in volume for pod in first for volume in pod["spec"]["volumes"])

        cluster.run("kubectl", "scale", "deployment/loom", "--replicas=0", "--namespace=server")
        until(lambda: not node.pods() and not node.busy)
        assert "is forbidden" not in node.logs()
        cluster.run("helm", "uninstall", "loom", "--namespace=server")
        assert cluster.get("pvc", "loom", "--namespace=server")["metadata"].get("deletionTimestamp") is None
        cluster.run(
            "helm", "install", "loom", CHART, "--namespace=server", f"--values={cluster.folder}/values.json"
        )
        ready_pod(node)
        assert labels_for(cluster, url) == list(LABELS)

    def may(*action):
        account = "--as=system:serviceaccount:server:loom"
        return cluster.run("kubectl", "auth", "can-i", *action, account, check=False).startswith("yes")

    assert may("create", "pods", "--namespace=server") and not may("create", "pods", "--namespace=default")
    assert not may("get", "secrets", "--namespace=server")


def test_with_the_recipe_for_gpus_each_worker_trains_on_one(cluster):
    taint = {"key": "team", "operator": "Exists"}
    executors = {"instances": 1, "cores": 2, "gpus": 2, "memory": "600m"}
    executors |= {"nodeSelector": {"pool": "gpus"}, "tolerations": [taint], "runtimeClassName": "nvidia"}
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
    (cluster.folder / "runtime.json").write_text(json.dumps({**runtime, "handler": "nvidia"}))
    cluster.run("kubectl", "create", f"--filename={cluster.folder}/runtime.json")
    values = {"conf": {"spark.master": f"k8s://{API}"}, "executors": executors, "podLabels": {"use": True}}
    install(cluster, "gpus", values)
    with Node(cluster, "gpus") as node, ThreadPoolExecutor(1) as user:
        labels, used = user.submit(labels_for, cluster, url_for_ada(cluster, node), tiny_encoder()), set()
        while wait([labels], 0.2).not_done:
            used |= {gpu for host in node.gpu_hosts for gpus in host.usage().values() for gpu in gpus}
        assert labels.result() == list(LABELS)
        # A worker takes only a GPU that the discovery script has registered with Spark.
        assert used == {0, 1} and len(node.gpu_hosts) == 1
        assert [pod["metadata"]["labels"]["use"] for pod in node.pods()] == ["true"] * 2
        [spec] = (pod["spec"] for pod in node.pods("--selector=spark-role=executor"))
    [container] = spec["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert (spec["nodeSelector"], spec["runtimeClassName"]) == ({"pool": "gpus"}, "nvidia")
    assert {"team", "nvidia.com/gpu"} <= {each["key"] for each in spec["tolerations"]}
    assert {"name": "shared-memory", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in spec["volumes"]


def test_a_gateway_trains_on_its_upstream(cluster, tmp_path):
    with running(StockServer(tmp_path, conf={"spark.connect.authenticate.token": "sesame"})) as upstream:
        values = {"mode": "gateway", "store": {"uri": (tmp_path / "store").as_uri()}}
        install(cluster, "gateway", values, upstream=f"url={upstream.url}", upstreamToken="token=sesame")
        with Node(cluster, "gateway") as node:
            assert labels_for(cluster, url_for_ada(cluster, node), tiny_encoder()) == list(LABELS)
            assert not any("projected" in volume for volume in node.pods()[0]["spec"]["volumes"])
            assert "sesame" not in json.dumps(node.pods()) + node.logs()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("mode=server", "Set image"),
        ("image=a,mode=proxy", "server or gateway"),
        ("image=a,mode=gateway,secrets.upstream=a", "needs store.uri"),
        ("image=a,mode=gateway,store.uri=s3://a", "needs secrets.upstream"),
        ("image=a,executors.gpus=0.5", "whole number"),
        ("image=a,executors.gpus=8", "Each GPU needs a core"),
        ("image=a,mode=gateway,store.uri=s3://a,secrets.upstream=a,executors.gpus=1", "has no executors"),
        (r"image=a,conf.spark\.sparkloom\.authentication=", "Set spark.sparkloom.authentication"),
    ],
)
def test_values_that_could_not_work_are_named(cluster, values, message):
    assert message in cluster.run("helm", "template", CHART, f"--set={values}", check=False)


def test_prometheus_gets_the_alert_rules(cluster, tmp_path):
    values = "image=a,prometheus.enabled=true,prometheus.labels.release=watch"
    cluster.run("helm", "template", CHART, f"--set={values}", f"--output-dir={tmp_path}")
    files = (yaml.safe_load_all(file.read_text()) for file in tmp_path.rglob("*.yaml"))
    made = {each["kind"]: each for file in files for each in file if each}
    assert made["PrometheusRule"]["spec"] == yaml.safe_load((ROOT / "deploy" / "alerts.yml").read_text())
    assert made["PodMonitor"]["metadata"]["labels"]["release"] == "watch"
    pod = made["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert made["PodMonitor"]["spec"]["selector"]["matchLabels"].items() <= pod.items()
