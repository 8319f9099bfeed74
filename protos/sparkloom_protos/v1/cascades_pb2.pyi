from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import production_pb2 as _production_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Cascade(_message.Message):
    __slots__ = ("score", "agreement", "confidence", "recall", "student", "seed")
    SCORE_FIELD_NUMBER: _ClassVar[int]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    STUDENT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    score: _production_pb2.Score
    agreement: float
    confidence: float
    recall: _containers.RepeatedCompositeFieldContainer[Recall]
    student: _models_pb2.ModelSource
    seed: int
    def __init__(self, score: _Optional[_Union[_production_pb2.Score, _Mapping]] = ..., agreement: _Optional[float] = ..., confidence: _Optional[float] = ..., recall: _Optional[_Iterable[_Union[Recall, _Mapping]]] = ..., student: _Optional[_Union[_models_pb2.ModelSource, _Mapping]] = ..., seed: _Optional[int] = ...) -> None: ...

class Recall(_message.Message):
    __slots__ = ("label", "recall")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    label: str
    recall: float
    def __init__(self, label: _Optional[str] = ..., recall: _Optional[float] = ...) -> None: ...

class CascadeReport(_message.Message):
    __slots__ = ("agreement", "confidence", "rows", "teaching_rows", "sampled_rows", "deferred_rows", "student", "student_is_reused", "spared_rows", "certified", "estimated", "classes", "curve")
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TEACHING_ROWS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_ROWS_FIELD_NUMBER: _ClassVar[int]
    DEFERRED_ROWS_FIELD_NUMBER: _ClassVar[int]
    STUDENT_FIELD_NUMBER: _ClassVar[int]
    STUDENT_IS_REUSED_FIELD_NUMBER: _ClassVar[int]
    SPARED_ROWS_FIELD_NUMBER: _ClassVar[int]
    CERTIFIED_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    CURVE_FIELD_NUMBER: _ClassVar[int]
    agreement: float
    confidence: float
    rows: int
    teaching_rows: int
    sampled_rows: int
    deferred_rows: int
    student: str
    student_is_reused: bool
    spared_rows: int
    certified: float
    estimated: float
    classes: _containers.RepeatedCompositeFieldContainer[ClassAgreement]
    curve: _containers.RepeatedCompositeFieldContainer[TradeOff]
    def __init__(self, agreement: _Optional[float] = ..., confidence: _Optional[float] = ..., rows: _Optional[int] = ..., teaching_rows: _Optional[int] = ..., sampled_rows: _Optional[int] = ..., deferred_rows: _Optional[int] = ..., student: _Optional[str] = ..., student_is_reused: bool = ..., spared_rows: _Optional[int] = ..., certified: _Optional[float] = ..., estimated: _Optional[float] = ..., classes: _Optional[_Iterable[_Union[ClassAgreement, _Mapping]]] = ..., curve: _Optional[_Iterable[_Union[TradeOff, _Mapping]]] = ...) -> None: ...

class ClassAgreement(_message.Message):
    __slots__ = ("label", "large_rows", "student_rows", "agreement", "at_least", "promised")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    LARGE_ROWS_FIELD_NUMBER: _ClassVar[int]
    STUDENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    PROMISED_FIELD_NUMBER: _ClassVar[int]
    label: str
    large_rows: int
    student_rows: int
    agreement: float
    at_least: float
    promised: float
    def __init__(self, label: _Optional[str] = ..., large_rows: _Optional[int] = ..., student_rows: _Optional[int] = ..., agreement: _Optional[float] = ..., at_least: _Optional[float] = ..., promised: _Optional[float] = ...) -> None: ...

class TradeOff(_message.Message):
    __slots__ = ("calls", "estimated", "certified")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    CERTIFIED_FIELD_NUMBER: _ClassVar[int]
    calls: float
    estimated: float
    certified: float
    def __init__(self, calls: _Optional[float] = ..., estimated: _Optional[float] = ..., certified: _Optional[float] = ...) -> None: ...
