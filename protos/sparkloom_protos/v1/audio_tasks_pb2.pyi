from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class SpeechRecognition(_message.Message):
    __slots__ = ("audio", "label", "language")
    AUDIO_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    audio: str
    label: str
    language: str
    def __init__(self, audio: _Optional[str] = ..., label: _Optional[str] = ..., language: _Optional[str] = ...) -> None: ...
