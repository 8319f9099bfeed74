"""Jobs that the releases stored become records that need no special treatment."""

import base64
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest

from sparkloom_protos.v1.training_pb2 import Strategy
from sparkloom_server.coordinator.migration.records import job_from_format_1
from sparkloom_server.coordinator.scoring.keys import SPARK_SCHEMA, output_schema
from sparkloom_server.coordinator.tenancy.job_records import job_types
from sparkloom_server.coordinator.training.planning import resolve
from sparkloom_server.store import codec


def stored(release, name):
    with tarfile.open(Path(__file__).parents[3] / "compatibility" / f"store-{release}.tar.gz") as archive:
        files = [each for each in archive if each.isfile() and Path(each.name).parent.name == "jobs"]
        [old] = (job for each in files if (job := json.load(archive.extractfile(each)))["name"] == name)
    if old["prepared"]:
        old["prepared"].pop("unencoded", None)  # An earlier step of the migration sees to it.
    return old | {"model_spec": old.pop("blueprint")}


def migrated(old):
    return codec.decode(codec.encode(job_from_format_1(old)), job_types())


@pytest.mark.parametrize(("release", "name"), [("v1", "unfinished"), ("v1", "topics"), ("0.2.0", "large")])
def test_a_training_job_tells_what_it_told(release, name):
    old = stored(release, name)
    info = migrated(stored(release, name)).describe()
    assert (info.name, info.status, info.person) == (name, old["status"], old["owner"])
    assert (dict(info.counts), list(info.notes)) == (old["counts"], old["notes"])
    assert codec.from_message(info.settings) == {"precision": "fp32"} | old["settings"]
    assert info.checkpoint_step == max((each["step"] for each in old["checkpoints"]), default=0)


@pytest.mark.parametrize(
    ("options", "rows", "batch", "lr"),
    [
        ({}, 100, 16, 5e-5),
        ({"strategy": {"fedavg": {}}}, 100, 16, 5e-5),
        ({"optimizer": {"sgd": {}}}, 42_667, 32, 1e-2),
        ({"optimizer": {"adam": {"lr": 0.5}}}, 42_666, 16, 0.5),
        ({"max_steps": "5"}, 10**6, 16, 5e-5),
        ({"global_batch_size": 6}, 100, 3, 5e-5),
    ],
)
def test_a_queued_job_of_the_first_release_keeps_its_fixed_defaults(options, rows, batch, lr):
    old = stored("v1", "unfinished") | {"options": options, "settings": None, "prepared": None, "counts": {}}
    old["snapshot"]["training"]["rows"] = rows
    [part] = migrated(old).parts
    chosen = resolve(part.options, part.workers, rows, True, profile=part.profile).settings
    optimizer = getattr(chosen.optimizer, chosen.optimizer.WhichOneof("kind"))
    assert (chosen.epochs, chosen.batch_size, optimizer.lr, chosen.precision) == (3, batch, lr, "fp32")
    assert chosen.warmup_steps == (0 if "strategy" in options else 0.1)


@pytest.mark.parametrize(
    ("name", "given", "fixed"),
    [
        ("fedavg", {}, {"sync_every": 0, "lr_factor": 1}),
        ("diloco", {"sync_every": "3"}, {"sync_every": 3, "outer_lr": 1, "outer_momentum": 0.5}),
        ("fedadam", {}, {"sync_every": 16, "outer_lr": 0.01, "betas": [0.9, 0.99], "tau": 1e-3}),
    ],
)
def test_a_queued_jobs_strategy_keeps_its_releases_defaults(name, given, fixed):
    options = {"strategy": {name: given}, "optimizer": {"adamw": {"lr": 1e-3}}, "max_steps": "5000"}
    old = stored("0.2.0", "large") | {"options": options, "settings": None, "prepared": None}
    [part] = migrated(old).parts
    chosen = resolve(part.options, 8, 10_000, True, profile=part.profile).settings
    assert chosen.strategy == Strategy(**{name: fixed | {"compression": "none"}})
    assert (chosen.warmup_steps, chosen.lr_scaling, chosen.optimizer.adamw.betas[0]) == (0, "none", 0.9)


@pytest.mark.parametrize(("named", "precision"), [("auto", "bf16"), ("fp32", "bf16"), ("int4", "int4")])
def test_the_flag_bf16_becomes_a_precision(named, precision):
    old = stored("0.2.0", "large")
    old["options"]["bf16"] = True
    old["settings"] |= {"bf16": True, "precision": named}
    [part] = migrated(old).parts
    assert (part.options.precision, part.settings.precision) == ("bf16", precision)


def test_a_half_done_scoring_job_gets_its_keys_types():
    old, snapshot = stored("0.2.0", "score-topics"), stored("0.2.0", "large")["snapshot"]
    schema = pa.schema({"key_0": pa.duration("us"), "input_0": pa.string()})
    old |= {"status": "running", "snapshot": snapshot | {"schema": base64.b64encode(schema.serialize())}}
    old["scoring"] |= {"key": ["age"], "done": [[0, 7]]}
    record = migrated(old)
    [part] = record.parts
    assert (part.committed, part.ended, record.describe().output) == (7, False, old["scoring"]["to"])
    footer = output_schema(part.snapshot.arrow_schema, part.key, pa.int32()).metadata
    fields = {each["name"]: each["type"] for each in json.loads(footer[SPARK_SCHEMA])["fields"]}
    assert fields == {"age": "interval day to second", "prediction": "integer"}
