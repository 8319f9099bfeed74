"""A table in a search. Its rows are searched whole, on the cluster."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.files.table import fold
from sparkloom.cli.searched import apart_from
from sparkloom.model import Model
from sparkloom.transport.spark import DataFrame
from sparkloom_protos.errors import DataError

_KINDS = {"array": "vector", "binary": "image", "struct": "image"}


@dataclass(frozen=True)
class SearchedTable:
    source: ClusterSource
    model: Model

    @property
    def name(self) -> str:
        return self.source.name

    def column(self, name: str | None) -> str:
        """By default the model's own, or else the only column."""
        usual, names = self.model.input_columns[0], self.source.schema.names
        if not name and not self.source.has(usual):
            if len(names) > 1:
                raise DataError(
                    f"There is no column {usual!r} in {self.name}. Name the one to read with --on."
                )
            name = names[0]
        column = self.source.column(name or usual)
        if self.model._task_class._takes_texts_too and fold(column) == fold(usual):
            self.source.refuse_paths(column, "rename the column")
        return column

    def kind_of(self, column: str) -> str:
        """What it holds: "vector", "image" or "text"."""
        return _KINDS.get(self.source.type_of(column).typeName(), "text")

    def apart_from(self, added: Iterable[str], *columns: str) -> tuple[DataFrame, list[str]]:
        """Its rows, with another name for each column that clashes, and the names of `columns` there."""
        before = self.source.schema.names
        renamed = dict(zip(before, apart_from(added, before, self.name), strict=True))
        paths = map(self.source.path, columns)
        return self.source.whole().toDF(*renamed.values()), [".".join([renamed[a], *b]) for a, *b in paths]
