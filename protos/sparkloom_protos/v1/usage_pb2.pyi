from sparkloom_protos.v1 import endpoints_pb2 as _endpoints_pb2
from sparkloom_protos.v1 import listings_pb2 as _listings_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UsageListing(_message.Message):
    __slots__ = ("all_tenants", "days", "page")
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    DAYS_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    all_tenants: bool
    days: int
    page: _listings_pb2.Page
    def __init__(self, all_tenants: bool = ..., days: _Optional[int] = ..., page: _Optional[_Union[_listings_pb2.Page, _Mapping]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("tenant", "job", "name", "slot_seconds", "rows", "stored_bytes", "endpoints", "predictions", "days")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SLOT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    DAYS_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    job: str
    name: str
    slot_seconds: float
    rows: int
    stored_bytes: int
    endpoints: _containers.RepeatedCompositeFieldContainer[_endpoints_pb2.EndpointUsage]
    predictions: _containers.RepeatedCompositeFieldContainer[PredictionUsage]
    days: _containers.RepeatedCompositeFieldContainer[DayUsage]
    def __init__(self, tenant: _Optional[str] = ..., job: _Optional[str] = ..., name: _Optional[str] = ..., slot_seconds: _Optional[float] = ..., rows: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., endpoints: _Optional[_Iterable[_Union[_endpoints_pb2.EndpointUsage, _Mapping]]] = ..., predictions: _Optional[_Iterable[_Union[PredictionUsage, _Mapping]]] = ..., days: _Optional[_Iterable[_Union[DayUsage, _Mapping]]] = ...) -> None: ...

class PredictionUsage(_message.Message):
    __slots__ = ("model", "rows", "failed_rows", "truncated_rows", "seconds")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FAILED_ROWS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_ROWS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    model: str
    rows: int
    failed_rows: int
    truncated_rows: int
    seconds: float
    def __init__(self, model: _Optional[str] = ..., rows: _Optional[int] = ..., failed_rows: _Optional[int] = ..., truncated_rows: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class DayUsage(_message.Message):
    __slots__ = ("day", "slot_seconds", "predicted_rows", "failed_rows", "truncated_rows", "prediction_seconds", "prompt_tokens", "completion_tokens")
    DAY_FIELD_NUMBER: _ClassVar[int]
    SLOT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_ROWS_FIELD_NUMBER: _ClassVar[int]
    FAILED_ROWS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_ROWS_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    day: str
    slot_seconds: float
    predicted_rows: int
    failed_rows: int
    truncated_rows: int
    prediction_seconds: float
    prompt_tokens: int
    completion_tokens: int
    def __init__(self, day: _Optional[str] = ..., slot_seconds: _Optional[float] = ..., predicted_rows: _Optional[int] = ..., failed_rows: _Optional[int] = ..., truncated_rows: _Optional[int] = ..., prediction_seconds: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ...) -> None: ...

class UsageList(_message.Message):
    __slots__ = ("usage", "page")
    USAGE_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    usage: _containers.RepeatedCompositeFieldContainer[Usage]
    page: _listings_pb2.PageInfo
    def __init__(self, usage: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ..., page: _Optional[_Union[_listings_pb2.PageInfo, _Mapping]] = ...) -> None: ...

class ClusterInfo(_message.Message):
    __slots__ = ("slots", "busy_slots", "held_slots", "wait_seconds", "loaded")
    class HeldSlotsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SLOTS_FIELD_NUMBER: _ClassVar[int]
    HELD_SLOTS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    slots: int
    busy_slots: int
    held_slots: _containers.ScalarMap[str, int]
    wait_seconds: float
    loaded: _containers.RepeatedCompositeFieldContainer[LoadedModel]
    def __init__(self, slots: _Optional[int] = ..., busy_slots: _Optional[int] = ..., held_slots: _Optional[_Mapping[str, int]] = ..., wait_seconds: _Optional[float] = ..., loaded: _Optional[_Iterable[_Union[LoadedModel, _Mapping]]] = ...) -> None: ...

class LoadedModel(_message.Message):
    __slots__ = ("host", "tenant", "model", "device", "copies")
    HOST_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    host: str
    tenant: str
    model: str
    device: str
    copies: int
    def __init__(self, host: _Optional[str] = ..., tenant: _Optional[str] = ..., model: _Optional[str] = ..., device: _Optional[str] = ..., copies: _Optional[int] = ...) -> None: ...
