from sparkloom_protos.v1 import inference_pb2 as _inference_pb2
from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JudgeLabels(_message.Message):
    __slots__ = ("rows", "model", "columns", "options")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ROWS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    rows: _training_pb2.Table
    model: _models_pb2.ModelRef
    columns: _containers.ScalarMap[str, str]
    options: _inference_pb2.InferenceOptions
    def __init__(self, rows: _Optional[_Union[_training_pb2.Table, _Mapping]] = ..., model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., columns: _Optional[_Mapping[str, str]] = ..., options: _Optional[_Union[_inference_pb2.InferenceOptions, _Mapping]] = ...) -> None: ...
