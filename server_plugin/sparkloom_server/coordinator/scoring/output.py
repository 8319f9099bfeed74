"""The folder that a scoring job fills. Readers skip names that begin with an underscore."""

from __future__ import annotations

import re
from contextlib import suppress

from sparkloom_protos.errors import DataError, PlanError, StoreError
from sparkloom_server.coordinator.tenancy.outputs import file_ending
from sparkloom_server.store.pieces import Piece, Range, joined
from sparkloom_server.store.store import Store

_SUCCESS, _DRAFTS = "_SUCCESS", "_sparkloom-"


class Output:
    def __init__(self, uri: str, shown_as: str, step_id: str) -> None:
        self.store = Store(uri)
        self.drafts = f"{_DRAFTS}{step_id}"
        self.shown_as = shown_as
        self._ending = file_ending(step_id)

    def require_empty(self) -> None:
        if self.store.is_file(""):
            raise PlanError(f"{self.shown_as} is a file. Name a folder.")
        if self.holds_others():
            raise PlanError(
                f"{self.shown_as} is not empty, and nothing was replaced.", option="overwrite", value=True
            )

    def holds_others(self) -> bool:
        """Anything that is not this job's."""
        return bool(self._others())

    def holds_only_predictions(self) -> bool:
        """Those of any scoring job."""
        return all(
            re.fullmatch(rf"{_SUCCESS}|part-\d+-\d+-\w{{12}}\.parquet", name) for name in self._others()
        )

    def clear(self) -> None:
        entries = self._others()
        # The mark first, so that no reader takes what is left for a whole output.
        for name in sorted(entries, key=lambda name: name != _SUCCESS):
            (self.store.delete if entries[name] else self.store.delete_folder)(name)

    def show(self, pieces: list[Piece]) -> None:
        """It may be repeated after a crash."""
        for piece in pieces:
            if self.store.is_file(piece.draft):
                self.store.move(piece.draft, f"part-{piece.start:012}-{piece.stop:012}{self._ending}")
        self.store.make_durable("")

    def require_just(self, ranges: list[Range]) -> None:
        """Someone may have deleted a piece, or written here, since the job began."""
        visible = [name for name in self._entries() if not name.startswith("_")]
        parts = [re.fullmatch(rf"part-(\d+)-(\d+){re.escape(self._ending)}", name) for name in visible]
        if not all(parts) or joined((int(part[1]), int(part[2])) for part in parts if part) != ranges:
            raise DataError(f"The files in {self.shown_as} were changed while this job ran. Submit it again.")

    def write_empty(self, parquet: bytes) -> None:
        """Spark cannot read a folder with no file to take the schema from."""
        self.store.write(f"part-{0:012}-{0:012}{self._ending}", parquet, durable=True)

    def discard_drafts(self) -> None:
        with suppress(StoreError):
            self.store.delete_folder(self.drafts)

    def mark_whole(self) -> None:
        self.store.write(_SUCCESS, b"", durable=True)

    def _others(self) -> dict[str, bool]:
        return {name: is_file for name, is_file in self._entries().items() if not name.endswith(self._ending)}

    def _entries(self) -> dict[str, bool]:
        """Whether each is a file."""
        return {
            name: entry.is_file for name, entry in self.store.list("").items() if not name.startswith(_DRAFTS)
        }
