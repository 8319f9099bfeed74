from sparkloom_protos.v1 import listings_pb2 as _listings_pb2
from sparkloom_protos.v1 import tasks_pb2 as _tasks_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ModelRef(_message.Message):
    __slots__ = ("id", "owner")
    ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    id: str
    owner: str
    def __init__(self, id: _Optional[str] = ..., owner: _Optional[str] = ...) -> None: ...

class ModelName(_message.Message):
    __slots__ = ("name", "version", "owner", "alias", "force", "note")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    ALIAS_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    owner: str
    alias: str
    force: bool
    note: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., owner: _Optional[str] = ..., alias: _Optional[str] = ..., force: bool = ..., note: _Optional[str] = ...) -> None: ...

class ModelSource(_message.Message):
    __slots__ = ("hub", "stored", "folder_uri", "trust_remote_code")
    HUB_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    FOLDER_URI_FIELD_NUMBER: _ClassVar[int]
    TRUST_REMOTE_CODE_FIELD_NUMBER: _ClassVar[int]
    hub: HubModel
    stored: ModelRef
    folder_uri: str
    trust_remote_code: bool
    def __init__(self, hub: _Optional[_Union[HubModel, _Mapping]] = ..., stored: _Optional[_Union[ModelRef, _Mapping]] = ..., folder_uri: _Optional[str] = ..., trust_remote_code: bool = ...) -> None: ...

class HubModel(_message.Message):
    __slots__ = ("id", "revision", "token")
    ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    id: str
    revision: str
    token: str
    def __init__(self, id: _Optional[str] = ..., revision: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("id", "name", "version", "task", "base_model", "created_at", "job_id", "metrics", "input_columns", "size_bytes", "has_adapter", "labels", "owner", "shared_with", "provenance", "aliases", "parent")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    BASE_MODEL_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    INPUT_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    SHARED_WITH_FIELD_NUMBER: _ClassVar[int]
    PROVENANCE_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    version: int
    task: _tasks_pb2.Task
    base_model: str
    created_at: float
    job_id: str
    metrics: _containers.ScalarMap[str, float]
    input_columns: _containers.RepeatedScalarFieldContainer[str]
    size_bytes: int
    has_adapter: bool
    labels: str
    owner: str
    shared_with: _containers.RepeatedScalarFieldContainer[str]
    provenance: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    parent: ModelName
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., task: _Optional[_Union[_tasks_pb2.Task, _Mapping]] = ..., base_model: _Optional[str] = ..., created_at: _Optional[float] = ..., job_id: _Optional[str] = ..., metrics: _Optional[_Mapping[str, float]] = ..., input_columns: _Optional[_Iterable[str]] = ..., size_bytes: _Optional[int] = ..., has_adapter: bool = ..., labels: _Optional[str] = ..., owner: _Optional[str] = ..., shared_with: _Optional[_Iterable[str]] = ..., provenance: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., parent: _Optional[_Union[ModelName, _Mapping]] = ...) -> None: ...

class ShareModel(_message.Message):
    __slots__ = ("model", "tenant", "withdraw")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    model: ModelRef
    tenant: str
    withdraw: bool
    def __init__(self, model: _Optional[_Union[ModelRef, _Mapping]] = ..., tenant: _Optional[str] = ..., withdraw: bool = ...) -> None: ...

class ModelListing(_message.Message):
    __slots__ = ("all_tenants", "name", "owner", "search", "parent", "page", "latest", "newest_first")
    ALL_TENANTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIRST_FIELD_NUMBER: _ClassVar[int]
    all_tenants: bool
    name: str
    owner: str
    search: str
    parent: ModelRef
    page: _listings_pb2.Page
    latest: bool
    newest_first: bool
    def __init__(self, all_tenants: bool = ..., name: _Optional[str] = ..., owner: _Optional[str] = ..., search: _Optional[str] = ..., parent: _Optional[_Union[ModelRef, _Mapping]] = ..., page: _Optional[_Union[_listings_pb2.Page, _Mapping]] = ..., latest: bool = ..., newest_first: bool = ...) -> None: ...

class ModelList(_message.Message):
    __slots__ = ("models", "page", "families")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    FAMILIES_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    page: _listings_pb2.PageInfo
    families: _containers.RepeatedCompositeFieldContainer[ModelFamily]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ..., page: _Optional[_Union[_listings_pb2.PageInfo, _Mapping]] = ..., families: _Optional[_Iterable[_Union[ModelFamily, _Mapping]]] = ...) -> None: ...

class ModelFamily(_message.Message):
    __slots__ = ("versions", "size_bytes", "aliases")
    class AliasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    versions: int
    size_bytes: int
    aliases: _containers.ScalarMap[str, int]
    def __init__(self, versions: _Optional[int] = ..., size_bytes: _Optional[int] = ..., aliases: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Storage(_message.Message):
    __slots__ = ("parts", "quota_bytes", "uncounted")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNCOUNTED_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[StoredPart]
    quota_bytes: int
    uncounted: _containers.RepeatedCompositeFieldContainer[StoredPart]
    def __init__(self, parts: _Optional[_Iterable[_Union[StoredPart, _Mapping]]] = ..., quota_bytes: _Optional[int] = ..., uncounted: _Optional[_Iterable[_Union[StoredPart, _Mapping]]] = ...) -> None: ...

class StoredPart(_message.Message):
    __slots__ = ("kind", "name", "size_bytes", "imported")
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    IMPORTED_FIELD_NUMBER: _ClassVar[int]
    kind: str
    name: str
    size_bytes: int
    imported: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[str] = ..., name: _Optional[str] = ..., size_bytes: _Optional[int] = ..., imported: _Optional[_Iterable[str]] = ...) -> None: ...

class ImportModel(_message.Message):
    __slots__ = ("source", "task")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    source: ModelSource
    task: _tasks_pb2.Task
    def __init__(self, source: _Optional[_Union[ModelSource, _Mapping]] = ..., task: _Optional[_Union[_tasks_pb2.Task, _Mapping]] = ...) -> None: ...

class ExportModel(_message.Message):
    __slots__ = ("model", "adapter", "format", "precision")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    model: ModelRef
    adapter: bool
    format: str
    precision: str
    def __init__(self, model: _Optional[_Union[ModelRef, _Mapping]] = ..., adapter: bool = ..., format: _Optional[str] = ..., precision: _Optional[str] = ...) -> None: ...

class FileInfo(_message.Message):
    __slots__ = ("name", "size_bytes", "sha256")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    name: str
    size_bytes: int
    sha256: str
    def __init__(self, name: _Optional[str] = ..., size_bytes: _Optional[int] = ..., sha256: _Optional[str] = ...) -> None: ...

class FileList(_message.Message):
    __slots__ = ("files", "saved_task")
    FILES_FIELD_NUMBER: _ClassVar[int]
    SAVED_TASK_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[FileInfo]
    saved_task: str
    def __init__(self, files: _Optional[_Iterable[_Union[FileInfo, _Mapping]]] = ..., saved_task: _Optional[str] = ...) -> None: ...

class ReadFile(_message.Message):
    __slots__ = ("model", "sha256", "offset")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    model: ModelRef
    sha256: str
    offset: int
    def __init__(self, model: _Optional[_Union[ModelRef, _Mapping]] = ..., sha256: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class UploadChunk(_message.Message):
    __slots__ = ("upload_id", "file", "offset", "data", "total_bytes")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    file: int
    offset: int
    data: bytes
    total_bytes: int
    def __init__(self, upload_id: _Optional[str] = ..., file: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class FinishUpload(_message.Message):
    __slots__ = ("upload_id", "files", "name", "task", "model_id")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    files: _containers.RepeatedCompositeFieldContainer[FileInfo]
    name: str
    task: _tasks_pb2.Task
    model_id: str
    def __init__(self, upload_id: _Optional[str] = ..., files: _Optional[_Iterable[_Union[FileInfo, _Mapping]]] = ..., name: _Optional[str] = ..., task: _Optional[_Union[_tasks_pb2.Task, _Mapping]] = ..., model_id: _Optional[str] = ...) -> None: ...

class UploadRef(_message.Message):
    __slots__ = ("upload_id",)
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    def __init__(self, upload_id: _Optional[str] = ...) -> None: ...

class ChunkList(_message.Message):
    __slots__ = ("chunks",)
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[UploadChunk]
    def __init__(self, chunks: _Optional[_Iterable[_Union[UploadChunk, _Mapping]]] = ...) -> None: ...
