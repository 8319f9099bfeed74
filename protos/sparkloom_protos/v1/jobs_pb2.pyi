from sparkloom_protos.v1 import cascades_pb2 as _cascades_pb2
from sparkloom_protos.v1 import listings_pb2 as _listings_pb2
from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobRef(_message.Message):
    __slots__ = ("id", "owner", "token_budget", "max_failed")
    ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    MAX_FAILED_FIELD_NUMBER: _ClassVar[int]
    id: str
    owner: str
    token_budget: int
    max_failed: float
    def __init__(self, id: _Optional[str] = ..., owner: _Optional[str] = ..., token_budget: _Optional[int] = ..., max_failed: _Optional[float] = ...) -> None: ...

class WatchJob(_message.Message):
    __slots__ = ("job", "seconds")
    JOB_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    job: JobRef
    seconds: float
    def __init__(self, job: _Optional[_Union[JobRef, _Mapping]] = ..., seconds: _Optional[float] = ...) -> None: ...

class JobInfo(_message.Message):
    __slots__ = ("id", "name", "status", "activity", "base_model", "created_at", "finished_at", "settings", "exchange", "step", "total_steps", "loss", "counts", "notes", "warnings", "failure", "model", "checkpoint_step", "owner", "queue_position", "output", "person", "output_is_table", "cascade", "kind", "run_seconds", "slots")
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    BASE_MODEL_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_AT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOTAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_STEP_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    QUEUE_POSITION_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PERSON_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IS_TABLE_FIELD_NUMBER: _ClassVar[int]
    CASCADE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    RUN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    status: str
    activity: str
    base_model: str
    created_at: float
    finished_at: float
    settings: _training_pb2.TrainingOptions
    exchange: str
    step: int
    total_steps: int
    loss: float
    counts: _containers.ScalarMap[str, int]
    notes: _containers.RepeatedScalarFieldContainer[str]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    failure: Failure
    model: _models_pb2.ModelInfo
    checkpoint_step: int
    owner: str
    queue_position: int
    output: str
    person: str
    output_is_table: bool
    cascade: _cascades_pb2.CascadeReport
    kind: str
    run_seconds: float
    slots: int
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., status: _Optional[str] = ..., activity: _Optional[str] = ..., base_model: _Optional[str] = ..., created_at: _Optional[float] = ..., finished_at: _Optional[float] = ..., settings: _Optional[_Union[_training_pb2.TrainingOptions, _Mapping]] = ..., exchange: _Optional[str] = ..., step: _Optional[int] = ..., total_steps: _Optional[int] = ..., loss: _Optional[float] = ..., counts: _Optional[_Mapping[str, int]] = ..., notes: _Optional[_Iterable[str]] = ..., warnings: _Optional[_Iterable[str]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., model: _Optional[_Union[_models_pb2.ModelInfo, _Mapping]] = ..., checkpoint_step: _Optional[int] = ..., owner: _Optional[str] = ..., queue_position: _Optional[int] = ..., output: _Optional[str] = ..., person: _Optional[str] = ..., output_is_table: bool = ..., cascade: _Optional[_Union[_cascades_pb2.CascadeReport, _Mapping]] = ..., kind: _Optional[str] = ..., run_seconds: _Optional[float] = ..., slots: _Optional[int] = ...) -> None: ...

class ReadLog(_message.Message):
    __slots__ = ("job", "after")
    JOB_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    job: JobRef
    after: int
    def __init__(self, job: _Optional[_Union[JobRef, _Mapping]] = ..., after: _Optional[int] = ...) -> None: ...

class LogLine(_message.Message):
    __slots__ = ("number", "at", "source", "text")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    number: int
    at: float
    source: str
    text: str
    def __init__(self, number: _Optional[int] = ..., at: _Optional[float] = ..., source: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class Log(_message.Message):
    __slots__ = ("lines", "ended")
    LINES_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    lines: _containers.RepeatedCompositeFieldContainer[LogLine]
    ended: bool
    def __init__(self, lines: _Optional[_Iterable[_Union[LogLine, _Mapping]]] = ..., ended: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "remedy")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    remedy: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., remedy: _Optional[str] = ...) -> None: ...

class JobListing(_message.Message):
    __slots__ = ("all_tenants", "status", "kind", "search", "owner", "page", "queue")
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    all_tenants: bool
    status: _containers.RepeatedScalarFieldContainer[str]
    kind: str
    search: str
    owner: str
    page: _listings_pb2.Page
    queue: bool
    def __init__(self, all_tenants: bool = ..., status: _Optional[_Iterable[str]] = ..., kind: _Optional[str] = ..., search: _Optional[str] = ..., owner: _Optional[str] = ..., page: _Optional[_Union[_listings_pb2.Page, _Mapping]] = ..., queue: bool = ...) -> None: ...

class JobList(_message.Message):
    __slots__ = ("jobs", "page", "statuses")
    class StatusesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    JOBS_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    STATUSES_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobInfo]
    page: _listings_pb2.PageInfo
    statuses: _containers.ScalarMap[str, int]
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobInfo, _Mapping]]] = ..., page: _Optional[_Union[_listings_pb2.PageInfo, _Mapping]] = ..., statuses: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("step", "epoch", "loss", "worker_losses", "learning_rate", "metrics", "examples", "examples_per_second", "compute_seconds", "exchange_seconds", "bytes_exchanged", "exchange")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    WORKER_LOSSES_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_EXCHANGED_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    step: int
    epoch: float
    loss: float
    worker_losses: _containers.RepeatedScalarFieldContainer[float]
    learning_rate: float
    metrics: _containers.ScalarMap[str, float]
    examples: int
    examples_per_second: float
    compute_seconds: float
    exchange_seconds: float
    bytes_exchanged: int
    exchange: str
    def __init__(self, step: _Optional[int] = ..., epoch: _Optional[float] = ..., loss: _Optional[float] = ..., worker_losses: _Optional[_Iterable[float]] = ..., learning_rate: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., examples: _Optional[int] = ..., examples_per_second: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., exchange_seconds: _Optional[float] = ..., bytes_exchanged: _Optional[int] = ..., exchange: _Optional[str] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("rounds",)
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    rounds: _containers.RepeatedCompositeFieldContainer[Round]
    def __init__(self, rounds: _Optional[_Iterable[_Union[Round, _Mapping]]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("role", "text", "tokens", "trained", "label")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    role: str
    text: str
    tokens: int
    trained: bool
    label: str
    def __init__(self, role: _Optional[str] = ..., text: _Optional[str] = ..., tokens: _Optional[int] = ..., trained: bool = ..., label: _Optional[str] = ...) -> None: ...

class Example(_message.Message):
    __slots__ = ("spans",)
    SPANS_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    def __init__(self, spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ...) -> None: ...

class ExampleList(_message.Message):
    __slots__ = ("examples",)
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    examples: _containers.RepeatedCompositeFieldContainer[Example]
    def __init__(self, examples: _Optional[_Iterable[_Union[Example, _Mapping]]] = ...) -> None: ...
