from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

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
    __slots__ = ()
    def __init__(self) -> None: ...
