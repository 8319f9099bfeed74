from sparkloom_protos.v1 import inference_pb2 as _inference_pb2
from sparkloom_protos.v1 import listings_pb2 as _listings_pb2
from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SetAlias(_message.Message):
    __slots__ = ("model", "alias", "force", "note")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    alias: str
    force: bool
    note: str
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., alias: _Optional[str] = ..., force: bool = ..., note: _Optional[str] = ...) -> None: ...

class AliasInfo(_message.Message):
    __slots__ = ("name", "alias", "version", "history", "owner")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    name: str
    alias: str
    version: int
    history: _containers.RepeatedCompositeFieldContainer[AliasChange]
    owner: str
    def __init__(self, name: _Optional[str] = ..., alias: _Optional[str] = ..., version: _Optional[int] = ..., history: _Optional[_Iterable[_Union[AliasChange, _Mapping]]] = ..., owner: _Optional[str] = ...) -> None: ...

class AliasChange(_message.Message):
    __slots__ = ("action", "version", "at", "person", "tenant", "note", "evidence")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    PERSON_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    action: str
    version: int
    at: float
    person: str
    tenant: str
    note: str
    evidence: Evidence
    def __init__(self, action: _Optional[str] = ..., version: _Optional[int] = ..., at: _Optional[float] = ..., person: _Optional[str] = ..., tenant: _Optional[str] = ..., note: _Optional[str] = ..., evidence: _Optional[_Union[Evidence, _Mapping]] = ...) -> None: ...

class Evidence(_message.Message):
    __slots__ = ("metric", "value", "rows", "fingerprint", "baseline_version", "baseline_value", "difference", "low", "high")
    METRIC_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BASELINE_VERSION_FIELD_NUMBER: _ClassVar[int]
    BASELINE_VALUE_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    metric: str
    value: float
    rows: int
    fingerprint: str
    baseline_version: int
    baseline_value: float
    difference: float
    low: float
    high: float
    def __init__(self, metric: _Optional[str] = ..., value: _Optional[float] = ..., rows: _Optional[int] = ..., fingerprint: _Optional[str] = ..., baseline_version: _Optional[int] = ..., baseline_value: _Optional[float] = ..., difference: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class AliasListing(_message.Message):
    __slots__ = ("all_tenants", "name", "owner")
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    all_tenants: bool
    name: str
    owner: str
    def __init__(self, all_tenants: bool = ..., name: _Optional[str] = ..., owner: _Optional[str] = ...) -> None: ...

class AliasList(_message.Message):
    __slots__ = ("aliases",)
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    aliases: _containers.RepeatedCompositeFieldContainer[AliasInfo]
    def __init__(self, aliases: _Optional[_Iterable[_Union[AliasInfo, _Mapping]]] = ...) -> None: ...

class CreateFunction(_message.Message):
    __slots__ = ("name", "model", "alias", "options", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: _models_pb2.ModelRef
    alias: str
    options: _inference_pb2.InferenceOptions
    replace: bool
    def __init__(self, name: _Optional[str] = ..., model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., alias: _Optional[str] = ..., options: _Optional[_Union[_inference_pb2.InferenceOptions, _Mapping]] = ..., replace: bool = ...) -> None: ...

class RegisterModel(_message.Message):
    __slots__ = ("name", "model", "options")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: _models_pb2.ModelRef
    options: _inference_pb2.InferenceOptions
    def __init__(self, name: _Optional[str] = ..., model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., options: _Optional[_Union[_inference_pb2.InferenceOptions, _Mapping]] = ...) -> None: ...

class FunctionRef(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class FunctionInfo(_message.Message):
    __slots__ = ("name", "model", "options", "created_at", "target", "problem")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: _models_pb2.ModelInfo
    options: _inference_pb2.InferenceOptions
    created_at: float
    target: str
    problem: str
    def __init__(self, name: _Optional[str] = ..., model: _Optional[_Union[_models_pb2.ModelInfo, _Mapping]] = ..., options: _Optional[_Union[_inference_pb2.InferenceOptions, _Mapping]] = ..., created_at: _Optional[float] = ..., target: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class FunctionListing(_message.Message):
    __slots__ = ("search", "page")
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    search: str
    page: _listings_pb2.Page
    def __init__(self, search: _Optional[str] = ..., page: _Optional[_Union[_listings_pb2.Page, _Mapping]] = ...) -> None: ...

class FunctionList(_message.Message):
    __slots__ = ("functions", "page")
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    functions: _containers.RepeatedCompositeFieldContainer[FunctionInfo]
    page: _listings_pb2.PageInfo
    def __init__(self, functions: _Optional[_Iterable[_Union[FunctionInfo, _Mapping]]] = ..., page: _Optional[_Union[_listings_pb2.PageInfo, _Mapping]] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("model", "data", "to", "key", "input_columns", "options", "overwrite", "workers", "token_budget", "to_table", "incremental", "max_failed")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    INPUT_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    OVERWRITE_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    TO_TABLE_FIELD_NUMBER: _ClassVar[int]
    INCREMENTAL_FIELD_NUMBER: _ClassVar[int]
    MAX_FAILED_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    data: _training_pb2.Table
    to: str
    key: _containers.RepeatedScalarFieldContainer[str]
    input_columns: _containers.RepeatedScalarFieldContainer[str]
    options: _inference_pb2.InferenceOptions
    overwrite: bool
    workers: int
    token_budget: int
    to_table: str
    incremental: bool
    max_failed: float
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., data: _Optional[_Union[_training_pb2.Table, _Mapping]] = ..., to: _Optional[str] = ..., key: _Optional[_Iterable[str]] = ..., input_columns: _Optional[_Iterable[str]] = ..., options: _Optional[_Union[_inference_pb2.InferenceOptions, _Mapping]] = ..., overwrite: bool = ..., workers: _Optional[int] = ..., token_budget: _Optional[int] = ..., to_table: _Optional[str] = ..., incremental: bool = ..., max_failed: _Optional[float] = ...) -> None: ...
