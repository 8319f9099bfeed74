"""The coordinator runs plans for a tenant with rights of its own, so our envelopes are routes too."""

import json
import shutil
from pathlib import Path

import pytest
from google.protobuf.any_pb2 import Any
from pyspark.sql.connect import functions as F
from pyspark.sql.connect import proto

import sparkloom as sl
from sparkloom.transport.spark import PEER, operator_frame
from sparkloom_protos.v1.service_pb2 import Call, Query
from tests.server.coordinator.confinement.routes import plan_of, routes
from tests.topics import tiny_classifier, tiny_encoder, topic_rows

TASK = sl.TextClassification()


def labelled(frame, text="value"):
    return frame.select(
        F.col(text).alias("text") if isinstance(text, str) else text.alias("text"),
        F.lit("animals").alias("label"),
    )


def train(s, data, **options):
    return s.loom.train(tiny_encoder().as_uri(), data, task=TASK, max_steps=1, workers=1, **options)


def score(s, data, to=None, **options):
    return s.loom.score(s.model, data, to=Path(to or s.fresh), key="label", **options)


def wrapped(name, value, prefix="type.googleapis.com"):
    return proto.Relation(extension=Any(type_url=f"{prefix}/sparkloom.v1.{name}", value=value))


def stolen_bytes(s):
    return plan_of(s.stolen).SerializeToString()


def evaluating(s, relation):
    """The client would have Spark analyse a DataFrame first. This goes straight to the coordinator."""
    data = {"relation": relation.SerializeToString()}
    return Query(client=PEER, evaluate={"model": s.model._call("predict", {}).model, "data": data})


def unseen(frame):
    """As a client that skips its own look at the schema."""
    frame._cached_schema = frame.sparkSession.sql("SELECT 'a' AS text, 'a' AS label").schema
    frame.__dict__["isStreaming"] = False
    return frame


FRAMES = {
    "a file": lambda s: labelled(s.stolen),
    "a file in SQL": lambda s: labelled(s.rows, F.expr(f"(SELECT max(value) FROM text.`{s.secret}`)")),
    "bob's table": lambda s: labelled(s.spark.table("bobs.plain")),
    "a udf": lambda s: labelled(s.rows, F.concat_ws("", F.udf(s.code)("value"))),
    "java_method": lambda s: labelled(s.rows, F.expr(s.call)),
}
TAKERS = {
    "train": train,
    "validate": lambda s, frame: train(s, topic_rows(9), validation=frame),
    "evaluate": lambda s, frame: s.model.evaluate(frame),
    "compare": lambda s, frame: s.loom.compare([s.model, s.model], frame),
    "score": score,
    "a cascade": lambda s, frame: score(s, frame, agreement=0.9, student=s.model),
    "transform": lambda s, frame: s.model.transform(frame),
    "an operator": lambda s, frame: operator_frame("spread_rows", {"partitions": 2}, rows=frame),
    "chunk": lambda s, frame: s.model.chunk(frame, "text"),
    "mistakes": lambda s, frame: s.model.mistakes(frame),
}
PLANS = {
    f"{taker} on {name}": lambda s, take=take, make=make: take(s, unseen(make(s)))
    for taker, take in TAKERS.items()
    for name, make in FRAMES.items()
}


def model_call(s, argument, prefix="type.googleapis.com"):
    call = Call(client=PEER, call=s.model._call("predict", {}))
    call.call.arguments.append(argument.to_plan(s.spark.client).SerializeToString())
    return proto.Expression(
        extension=Any(type_url=f"{prefix}/sparkloom.v1.Call", value=call.SerializeToString())
    )


ENVELOPES = {
    "a model on java_method": lambda s: s.model(F.expr(s.call)),
    "a model on a udf": lambda s: s.model(F.udf(s.code)("value")),
    "a model on a file": lambda s: s.model(F.expr(f"(SELECT max(value) FROM text.`{s.secret}`)")),
    "a model on a model on java_method": lambda s: s.model(s.model(F.expr(s.call)).label),
    "a registered model on java_method": lambda s: s.model.register("topic") or "SELECT topic($call)",
    "a call with another prefix": lambda s: model_call(s, F.expr(s.call), "example.org"),
    "a StockRelation": lambda s: wrapped("StockRelation", stolen_bytes(s)),
    "a StockRelation with another prefix": lambda s: wrapped("StockRelation", stolen_bytes(s), "example.org"),
    "a LabelledRelation": lambda s: wrapped("LabelledRelation", b"label\n" + stolen_bytes(s)),
    "a query under a limit": lambda s: proto.Relation(
        limit={
            "input": wrapped("Query", evaluating(s, plan_of(labelled(s.stolen))).SerializeToString()),
            "limit": 1,
        }
    ),
    "a StockRelation in a query": lambda s: wrapped(
        "Query",
        evaluating(
            s, wrapped("StockRelation", plan_of(labelled(s.stolen)).SerializeToString())
        ).SerializeToString(),
    ),
}


def model_folder(s, files):
    folder = shutil.copytree(tiny_classifier(), s.fresh)
    for name in files:
        Path(folder, name).unlink(missing_ok=True)
    return Path(s.add(folder, files)).as_uri()


def with_own_code(s):
    config = json.loads((tiny_classifier() / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
    return model_folder(s, {"config.json": json.dumps(config), "mine.py": "open('$marks/ran', 'w')"})


OPTIONS = {
    "a model outside": lambda s: s.loom.pretrained(Path(s.outside).as_uri()),
    "a model in the store": lambda s: s.loom.pretrained(Path(s.store).as_uri()),
    "a model behind percent signs": lambda s: s.loom.pretrained(f"file://{s.own}/%2e%2e/%2e%2e/bob/scene"),
    "a model with a link": lambda s: s.loom.pretrained(model_folder(s, {"config.json": Path(s.secret)})),
    "a model with code": lambda s: s.loom.pretrained(with_own_code(s), task=TASK, trust_remote_code=True),
    "a function on a model outside": lambda s: s.loom.create_function("made", Path(s.outside).as_uri()),
    "a data set outside": lambda s: train(s, sl.HubDataset(Path(s.outside, "json").as_uri())),
    "a data set with a link": lambda s: train(
        s, sl.HubDataset(Path(s.plant({"train.json": Path(s.outside, "json/part.json")})).as_uri())
    ),
    "scores to outside": lambda s: score(s, labelled(s.rows), s.new),
    "scores over bob's files": lambda s: score(s, labelled(s.rows), f"{s.bob}/json", overwrite=True),
    "scores to the library": lambda s: score(s, labelled(s.rows), f"{s.library}/new"),
    "scores through a link": lambda s: score(
        s, labelled(s.rows), f"{s.plant({'link': Path(s.outside)})}/link/new"
    ),
    "a hook": lambda s: train(s, topic_rows(9), loss_fn=s.code),
    "a custom task": lambda s: s.loom.train(
        None,
        [{"x": 1.0, "y": 1.0}] * 4,
        task=sl.CustomTask(model_fn=s.code, features="x", label="y", loss="mse"),
    ),
}


@pytest.mark.parametrize("route", routes(PLANS, ENVELOPES, OPTIONS))
def test_it_is_refused(trial, route):
    trial.refuses(route)
