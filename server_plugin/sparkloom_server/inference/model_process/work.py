"""What can be asked of a stored model, as JSON that a Python worker hands on unopened."""

from __future__ import annotations

import base64
from typing import Any

import msgspec
import pyarrow as pa

from sparkloom_server.inference.evaluation import FinishEvaluation, ResampleTallies
from sparkloom_server.inference.mistakes import JudgeRows
from sparkloom_server.inference.model_process.wire import PackedWork
from sparkloom_server.inference.prediction import Predict
from sparkloom_server.inference.splitting import SplitTexts
from sparkloom_server.inference.tallying import TallyRows
from sparkloom_server.store import codec
from sparkloom_server.store.store import Store

Work = Predict | TallyRows | FinishEvaluation | ResampleTallies | SplitTexts | JudgeRows


def pack(work: Work) -> PackedWork:
    model, description = work.model, msgspec.json.encode(work, enc_hook=_encode)
    store_id, stall_seconds = model.environment.store_id, model.environment.stall_seconds
    # An endpoint has no weights to share, and must not wait for a GPU's turn.
    in_worker = model.model_spec.has_user_code or model.model_spec.endpoint is not None
    uri = model.environment.store.uri
    return PackedWork(
        description, store_id, model.id, in_worker, stall_seconds, model.loan, uri, model.account
    )


def unpack(description: bytes) -> Work:
    return msgspec.json.decode(description, type=Work, dec_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, Store):
        return value.uri
    return value.serialize().to_pybytes() if isinstance(value, pa.Schema) else codec.from_message(value)


def _decode(kind: type, value: Any) -> Any:
    if kind is Store:
        return Store(value)
    if kind is pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(value)))
    return codec.to_message(kind, value)
