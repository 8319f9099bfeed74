from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Code(_message.Message):
    __slots__ = ("import_path", "pickled", "python_version")
    IMPORT_PATH_FIELD_NUMBER: _ClassVar[int]
    PICKLED_FIELD_NUMBER: _ClassVar[int]
    PYTHON_VERSION_FIELD_NUMBER: _ClassVar[int]
    import_path: str
    pickled: bytes
    python_version: str
    def __init__(self, import_path: _Optional[str] = ..., pickled: _Optional[bytes] = ..., python_version: _Optional[str] = ...) -> None: ...

class Hooks(_message.Message):
    __slots__ = ("optimizer_fn", "loss_fn", "collate_fn", "metrics_fn")
    OPTIMIZER_FN_FIELD_NUMBER: _ClassVar[int]
    LOSS_FN_FIELD_NUMBER: _ClassVar[int]
    COLLATE_FN_FIELD_NUMBER: _ClassVar[int]
    METRICS_FN_FIELD_NUMBER: _ClassVar[int]
    optimizer_fn: Code
    loss_fn: Code
    collate_fn: Code
    metrics_fn: Code
    def __init__(self, optimizer_fn: _Optional[_Union[Code, _Mapping]] = ..., loss_fn: _Optional[_Union[Code, _Mapping]] = ..., collate_fn: _Optional[_Union[Code, _Mapping]] = ..., metrics_fn: _Optional[_Union[Code, _Mapping]] = ...) -> None: ...

class CustomTask(_message.Message):
    __slots__ = ("model_fn", "features", "label", "loss_name", "loss_code", "output_schema", "output_fn")
    MODEL_FN_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    LOSS_NAME_FIELD_NUMBER: _ClassVar[int]
    LOSS_CODE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FN_FIELD_NUMBER: _ClassVar[int]
    model_fn: Code
    features: _containers.RepeatedCompositeFieldContainer[ModuleArgument]
    label: str
    loss_name: str
    loss_code: Code
    output_schema: str
    output_fn: Code
    def __init__(self, model_fn: _Optional[_Union[Code, _Mapping]] = ..., features: _Optional[_Iterable[_Union[ModuleArgument, _Mapping]]] = ..., label: _Optional[str] = ..., loss_name: _Optional[str] = ..., loss_code: _Optional[_Union[Code, _Mapping]] = ..., output_schema: _Optional[str] = ..., output_fn: _Optional[_Union[Code, _Mapping]] = ...) -> None: ...

class ModuleArgument(_message.Message):
    __slots__ = ("name", "columns", "joined", "dtype")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    joined: bool
    dtype: str
    def __init__(self, name: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., joined: bool = ..., dtype: _Optional[str] = ...) -> None: ...
