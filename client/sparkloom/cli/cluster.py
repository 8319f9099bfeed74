"""Rows that --table or --query names. They stay on the cluster, with the types that they have there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sparkloom.cli import console
from sparkloom.cli.files.table import find_path, fold
from sparkloom.cli.parser import Arguments
from sparkloom.cli.queries import plain, query_frame
from sparkloom.tasks import class_of, roles_of
from sparkloom.transport import spark
from sparkloom.transport.spark import Column, DataFrame, SparkSession
from sparkloom_protos.columns import quoted, type_at
from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1 import tasks_pb2


@dataclass(frozen=True)
class ClusterSource:
    # As the user wrote it, such as --table or --validation-query.
    flag: str
    text: str
    arguments: Arguments

    @property
    def name(self) -> str:
        return self.text if self.flag.endswith("table") else f"the result of {self.flag}"

    @cached_property
    def frame(self) -> DataFrame:
        """Analysed and not run, so that a wrong name is found before any work."""

        def analysed(session: SparkSession) -> DataFrame:
            is_table = self.flag.endswith("table")
            frame = session.read.table(self.text) if is_table else query_frame(session, self.text)
            _ = frame.schema
            return frame

        link = console.loom_of(self.arguments)._link
        try:
            return link.in_session(analysed)
        except PlanError as error:
            raise PlanError(f"{self.flag}: {plain(error.problem)}") from None

    @property
    def schema(self) -> Any:
        return self.frame.schema

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, self.schema.names)

    def path(self, name: str) -> Sequence[str]:
        """To a column or a nested field, whose name is matched as it is in a file."""
        path = find_path(self.name, self.schema, name)
        self._refuse_repeated([each for each in self.schema.names if each.casefold() == path[0].casefold()])
        return path

    def column(self, name: str) -> str:
        return ".".join(self.path(name))

    def cells(self, name: str) -> Column:
        return spark.col(quoted(*self.path(name)))

    def select(self, columns: Mapping[str, str]) -> DataFrame:
        """For each key, the column that it maps to."""
        return self.frame.select(*(self.cells(own).alias(name) for name, own in columns.items()))

    def whole(self) -> DataFrame:
        """For a command that writes every column."""
        self._refuse_repeated(self.schema.names)
        return self.frame

    def type_of(self, name: str) -> Any:
        return type_at(self.schema, self.path(name))

    def refuse_paths(self, name: str, remedy: str) -> None:
        """For the column of images of a model that would embed their paths as texts."""
        if self.type_of(name).typeName() in ("string", "varchar", "char"):
            raise DataError(
                f"The column {name!r} of {self.name} holds strings, not the bytes of image files. If they "
                f"are texts to embed, {remedy}."
            )

    def examples(
        self,
        task: tasks_pb2.Task,
        known_labels: Sequence[Any] = (),
        renamed: Mapping[str, str] = {},
        roles: Mapping[str, str] | None = None,
    ) -> DataFrame:
        """As `FileSource.examples`. The labels have a type already, so the known ones change nothing."""
        wanted = {name: renamed.get(name, name) for name in (roles_of(task) if roles is None else roles)}
        optional = class_of(task)._optional_columns
        read = {name: own for name, own in wanted.items() if own not in optional or self.has(own)}
        return self.select(read)

    def _refuse_repeated(self, names: Sequence[str]) -> None:
        for name, count in Counter(map(str.casefold, names)).items():
            if count > 1:
                raise DataError(
                    f"There are {count} columns {name!r} in {self.name}. Rename all but one, with AS."
                )
