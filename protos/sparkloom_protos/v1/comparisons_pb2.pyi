from sparkloom_protos.v1 import inference_pb2 as _inference_pb2
from sparkloom_protos.v1 import models_pb2 as _models_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Compare(_message.Message):
    __slots__ = ("first", "others", "metric")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    first: _inference_pb2.Evaluate
    others: _containers.RepeatedCompositeFieldContainer[_models_pb2.ModelRef]
    metric: str
    def __init__(self, first: _Optional[_Union[_inference_pb2.Evaluate, _Mapping]] = ..., others: _Optional[_Iterable[_Union[_models_pb2.ModelRef, _Mapping]]] = ..., metric: _Optional[str] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("models", "metric", "figures", "slices", "counts", "warnings", "origin")
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ComparedModel]
    metric: str
    figures: _containers.RepeatedCompositeFieldContainer[Figure]
    slices: _containers.RepeatedCompositeFieldContainer[ComparedSlice]
    counts: _containers.ScalarMap[str, int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    origin: _inference_pb2.Origin
    def __init__(self, models: _Optional[_Iterable[_Union[ComparedModel, _Mapping]]] = ..., metric: _Optional[str] = ..., figures: _Optional[_Iterable[_Union[Figure, _Mapping]]] = ..., slices: _Optional[_Iterable[_Union[ComparedSlice, _Mapping]]] = ..., counts: _Optional[_Mapping[str, int]] = ..., warnings: _Optional[_Iterable[str]] = ..., origin: _Optional[_Union[_inference_pb2.Origin, _Mapping]] = ...) -> None: ...

class ComparedModel(_message.Message):
    __slots__ = ("title", "counts")
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TITLE_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    title: str
    counts: _containers.ScalarMap[str, int]
    def __init__(self, title: _Optional[str] = ..., counts: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ComparedSlice(_message.Message):
    __slots__ = ("value", "figures")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    value: str
    figures: _containers.RepeatedCompositeFieldContainer[Figure]
    def __init__(self, value: _Optional[str] = ..., figures: _Optional[_Iterable[_Union[Figure, _Mapping]]] = ...) -> None: ...

class Figure(_message.Message):
    __slots__ = ("model", "metric", "rows", "value", "difference", "low", "high", "verdict")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    model: int
    metric: str
    rows: int
    value: float
    difference: float
    low: float
    high: float
    verdict: str
    def __init__(self, model: _Optional[int] = ..., metric: _Optional[str] = ..., rows: _Optional[int] = ..., value: _Optional[float] = ..., difference: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., verdict: _Optional[str] = ...) -> None: ...

class Promote(_message.Message):
    __slots__ = ("candidate", "alias", "force", "note", "metric")
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    candidate: _inference_pb2.Evaluate
    alias: str
    force: bool
    note: str
    metric: str
    def __init__(self, candidate: _Optional[_Union[_inference_pb2.Evaluate, _Mapping]] = ..., alias: _Optional[str] = ..., force: bool = ..., note: _Optional[str] = ..., metric: _Optional[str] = ...) -> None: ...

class Promotion(_message.Message):
    __slots__ = ("model", "comparison", "refusal")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelInfo
    comparison: Comparison
    refusal: str
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelInfo, _Mapping]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ..., refusal: _Optional[str] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("evaluation", "comparison")
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    evaluation: _inference_pb2.Evaluation
    comparison: Comparison
    def __init__(self, evaluation: _Optional[_Union[_inference_pb2.Evaluation, _Mapping]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ...) -> None: ...

class ResultList(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ...) -> None: ...
