from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor

class TokenClassification(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CausalLM(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MaskedLM(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Seq2Seq(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Embedding(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
