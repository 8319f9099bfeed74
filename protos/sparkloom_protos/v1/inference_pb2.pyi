from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ModelCall(_message.Message):
    __slots__ = ("model", "arguments", "options", "method")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    arguments: _containers.RepeatedScalarFieldContainer[bytes]
    options: InferenceOptions
    method: str
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., arguments: _Optional[_Iterable[bytes]] = ..., options: _Optional[_Union[InferenceOptions, _Mapping]] = ..., method: _Optional[str] = ...) -> None: ...

class InferenceOptions(_message.Message):
    __slots__ = ("batch_size", "all_scores", "logits", "threshold")
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALL_SCORES_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    all_scores: bool
    logits: bool
    threshold: float
    def __init__(self, batch_size: _Optional[int] = ..., all_scores: bool = ..., logits: bool = ..., threshold: _Optional[float] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ("model", "data", "columns")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    data: _training_pb2.Table
    columns: _containers.ScalarMap[str, str]
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., data: _Optional[_Union[_training_pb2.Table, _Mapping]] = ..., columns: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Evaluation(_message.Message):
    __slots__ = ("metrics", "counts")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    metrics: _containers.ScalarMap[str, float]
    counts: _containers.ScalarMap[str, int]
    def __init__(self, metrics: _Optional[_Mapping[str, float]] = ..., counts: _Optional[_Mapping[str, int]] = ...) -> None: ...
