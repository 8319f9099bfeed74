from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from google.protobuf.message import Message
from typing_extensions import Self

from sparkloom.options.messages import M, build, refuse_unknown
from sparkloom_protos.errors import PlanError


class Options:
    """Base of the dataclasses whose fields are those of one message."""

    _message_type: ClassVar[type[Message]]
    # Its field in the envelope that holds one of several kinds.
    _kind: ClassVar[str]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if args:
            raise PlanError(f"{cls.__name__} takes its options by name: {', '.join(_names(cls)) or 'none'}.")
        refuse_unknown(cls.__name__, options, _names(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._message()

    @classmethod
    def _kinds(cls) -> dict[str, type[Self]]:
        """This class and its subclasses, by their `_kind`."""
        found = {cls._kind: cls} if "_kind" in vars(cls) else {}
        for subclass in cls.__subclasses__():
            found |= subclass._kinds()
        return found

    def _values(self) -> dict[str, Any]:
        """The message's fields. Overridden where an option needs converting."""
        return {name: getattr(self, name) for name in _names(type(self))}

    def _message(self) -> Any:
        return build(self._message_type, self._values(), owner=type(self).__name__)

    def _within(self, envelope: type[M]) -> M:
        return envelope(**{self._kind: self._message()})


def _names(options_type: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(options_type)]
