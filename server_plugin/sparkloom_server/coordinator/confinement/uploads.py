"""A confined tenant's artifacts. They may only be the rows and the schema of a large local DataFrame."""

from __future__ import annotations

import re

from google.protobuf.message import DecodeError
from pyspark.sql.connect import proto

from sparkloom_protos.errors import PlanError
from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.rules import Confinement

# No schema can begin as an Arrow stream does.
_ARROW = b"\xff\xff\xff\xff"
# Until Spark 4.1, an artifact is a LocalRelation: the rows' tag and length, the rows, and then the schema.
_ROWS_FIELD = re.compile(rb"\x0a([\x80-\xff]{0,4}[\x00-\x7f])" + _ARROW)
_LARGEST_SCHEMA = 8 << 20


class Upload:
    """One call, in which a large artifact comes in many requests."""

    def __init__(self, confinement: Confinement) -> None:
        self._confinement = confinement
        self._chunks_left = 0
        self._rows_left = 0.0
        self._in_relation = False
        self._schema = bytearray()

    def check(self, request: Node) -> None:
        for artifact in request.batch.artifacts:
            self._begin(artifact.name, 1, artifact.data.data)
        if "begin_chunk" in request.present:
            first = request.begin_chunk
            self._begin(first.name, first.num_chunks, first.initial_chunk.data)
        if "chunk" in request.present:
            self._add(request.chunk.data)

    def _begin(self, name: str, chunks: int, data: bytes) -> None:
        if not re.fullmatch(r"cache/[0-9a-f]+", name):
            raise self._confinement.refusal(f"The artifact {name}")
        if self._chunks_left:
            raise PlanError("An artifact began before the last one had ended.")
        self._chunks_left, self._rows_left, self._in_relation = chunks, 0, False
        if data.startswith(_ARROW):
            self._rows_left = float("inf")
        elif field := _ROWS_FIELD.match(data):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(field[1]))
            self._rows_left, self._in_relation = field.end(1) + length, True
        self._add(data)

    def _add(self, data: bytes) -> None:
        if self._chunks_left <= 0:
            raise PlanError("A chunk belongs to no artifact.")
        skipped = int(min(self._rows_left, len(data)))
        self._rows_left -= skipped
        self._schema += data[skipped:]
        self._chunks_left -= 1
        if len(self._schema) > _LARGEST_SCHEMA:
            raise self._confinement.refusal("An artifact that is neither rows nor a schema")
        if not self._chunks_left:
            rest, self._schema = bytes(self._schema), bytearray()
            self._check_schema(rest)

    def _check_schema(self, data: bytes) -> None:
        """Nothing says which of the two forms Spark will take it for."""
        if not self._in_relation:
            self._confinement.data_type(data.decode(errors="replace"))
        try:
            self._confinement.data_type(proto.LocalRelation.FromString(data).schema)
        except DecodeError:
            if self._in_relation:
                raise PlanError("The artifact is not a valid relation.") from None
