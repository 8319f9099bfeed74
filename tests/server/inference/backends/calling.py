"""Predicting and evaluating as a Spark task does, with work that has been through its JSON."""

import pyarrow as pa

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.evaluation import FinishEvaluation
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.model_process.work import pack, unpack
from sparkloom_server.inference.prediction import Predict
from sparkloom_server.inference.tallying import TallyRows
from sparkloom_server.store.arrow_streams import read_table
from sparkloom_server.store.layout import open_format

PNG = b"\x89PNG\r\n\x1a\n\0\0"


def on_executor(store, spec):
    return ModelOnExecutor(Environment(store, open_format(store).store_id), "id", spec, "")


def sent(work):
    return unpack(pack(work).description)


def predict(model, *columns, method="predict", **options):
    rows = pa.table(list(columns), list(map(str, range(len(columns)))))
    work = sent(Predict(model, method, InferenceOptions(**options), "title"))
    return read_table(work(rows, b""))["prediction"].to_pylist()


def evaluate(model, columns, generate=None, **options):
    """`columns` are named by role."""
    rows = pa.table(columns)
    model.task().settle(rows.schema)
    generate = None if generate is None else InferenceOptions(**generate)
    tally = sent(TallyRows(model, rows.schema, generate=generate, **options))(rows, b"")
    finish = sent(FinishEvaluation(model, rows.schema))
    return Reply.FromString(finish(pa.table({"result": [tally], "error": [None]}), b"")).evaluation
