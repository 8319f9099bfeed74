"""The folder that a scoring job fills. Readers skip names that begin with an underscore.

Jobs of two servers may want the same folder, and the last to claim it gets it. It deletes the other's claim,
then the other's hidden files, and only then looks at the folder. The other checks its claim between finding a
hidden file and moving it into view. So the newcomer sees each such file, or that move fails.
"""

from __future__ import annotations

import re
from contextlib import suppress

from sparkloom_protos.errors import BusyError, DataError, PlanError, StoreError
from sparkloom_server.coordinator.tenancy.outputs import file_ending
from sparkloom_server.store.pieces import Piece, Range, joined
from sparkloom_server.store.store import Store

_SUCCESS, _OURS, _SET_ASIDE = "_SUCCESS", "_sparkloom-", "_failed"


class Output:
    def __init__(self, store: Store, shown_as: str, step_id: str) -> None:
        self.store = store
        self.shown_as = shown_as
        self.drafts = f"{_OURS}{step_id}"
        # For pieces that count, but that readers may not see yet.
        self._held, self._claim = f"{self.drafts}-held", f"{self.drafts}-claim"
        self._ending = file_ending(step_id)

    def require_empty(self) -> None:
        self.require_folder()
        if self.holds_others():
            raise PlanError(
                f"{self.shown_as} is not empty, and nothing was changed.", remedy="add_or_replace"
            )

    def require_folder(self) -> None:
        if self.store.is_file(""):
            raise PlanError(f"{self.shown_as} is a file. Name a folder.")

    def holds_others(self) -> bool:
        """Anything that is not this job's."""
        return bool(self._others())

    def holds_only_predictions(self) -> bool:
        """Those of any scoring job."""
        ours = rf"{_SUCCESS}|{_SET_ASIDE}|part-\d+-\d+-\w{{12}}\.parquet"
        return all(re.fullmatch(ours, name) for name in self._others())

    def earlier_files(self) -> list[str]:
        """All that readers see, which a job can add to only if it is plain files."""
        entries = self._others()
        for name in sorted(entries):
            if not entries[name] and name != _SET_ASIDE:
                raise PlanError(
                    f"{self.shown_as} holds the folder {name}, so a job cannot add files to it. If it is a "
                    "table's, write to the table.",
                    option="to_table",
                )
        return sorted(name for name in entries if not name.startswith("_"))

    def claim(self) -> None:
        self.store.write(self._claim, b"", durable=True)
        for name in filter(lambda name: name.endswith("-claim"), self._of_rivals()):
            self.store.delete(name)
        for name in self._of_rivals():
            self.store.delete_folder(name)

    def require_claim(self) -> None:
        if not self.store.is_file(self._claim):
            raise BusyError(
                f"A later job has taken over {self.shown_as}, or the folder was emptied, so this job adds "
                "nothing more. To score any rows that it still lacks, submit a new job."
            )

    def give_up_claim(self) -> None:
        self.store.delete(self._claim)

    def clear(self) -> None:
        entries = self._others()
        # The mark first, so that no reader takes what is left for a whole output.
        for name in sorted(entries, key=lambda name: name != _SUCCESS):
            (self.store.delete if entries[name] else self.store.delete_folder)(name)

    def keep(self, pieces: list[Piece], *, in_view: bool) -> None:
        """It may be repeated after a crash."""
        folder = "" if in_view else f"{self._held}/"
        drafts = [piece for piece in pieces if piece.draft and self.store.is_file(piece.draft)]
        self._move({piece.draft: folder + self._name(piece.start, piece.stop) for piece in drafts}, in_view)

    def held(self) -> list[str]:
        return [f"{self._held}/{name}" for name in sorted(self.store.list(self._held))]

    def show_held(self) -> None:
        self._move({path: path.rpartition("/")[2] for path in self.held()}, in_view=True)

    def set_aside(self, name: str, good: str, failed: str) -> None:
        """Replaces a file with the draft of its predictions, and hides the draft of its failed rows."""
        # Hadoop would hold the new file to the old one's checksum.
        self.store.delete(f".{name}.crc")
        if failed:
            self._move({failed: f"{_SET_ASIDE}/{name}", good: name}, in_view=True)

    def has_just(self, ranges: list[Range], unwritten: list[Range]) -> bool:
        """Of this job's files. Someone may have deleted one since the job began."""
        names = {*self._entries(), *self.store.list(self._held)}
        parts = (re.fullmatch(rf"part-(\d+)-(\d+){re.escape(self._ending)}", name) for name in names)
        found = [(int(part[1]), int(part[2])) for part in parts if part and part[1] != part[2]]
        return joined([*found, *unwritten]) == ranges

    def shows_others(self) -> bool:
        return any(not name.startswith("_") for name in self._others())

    def changed(self) -> DataError:
        return DataError(f"The files in {self.shown_as} were changed while this job ran. Submit it again.")

    def discard_drafts(self, *, held_too: bool = False) -> None:
        with suppress(StoreError):
            self.store.delete_folder(self.drafts)
        if held_too:
            self.store.delete_folder(self._held)

    def mark_partial(self) -> None:
        self.store.delete(_SUCCESS)

    def mark_whole(self, empty_file: bytes) -> None:
        entries = self._entries()
        # Spark cannot read a folder with no file to take the schema from.
        if all(name.startswith("_") for name in entries):
            self.store.write(self._name(0, 0), empty_file, durable=True)
        if _SUCCESS not in entries:
            self.store.write(_SUCCESS, b"", durable=True)

    def _move(self, targets: dict[str, str], in_view: bool) -> None:
        if targets and in_view:
            self.require_claim()
        for source, target in targets.items():
            self.store.move(source, target)
        for folder in {target.rpartition("/")[0] for target in targets.values()}:
            self.store.make_durable(folder)

    def _name(self, start: int, stop: int) -> str:
        return f"part-{start:012}-{stop:012}{self._ending}"

    def _of_rivals(self) -> list[str]:
        return [name for name in self.store.list("") if name.startswith(_OURS) and self.drafts not in name]

    def _others(self) -> dict[str, bool]:
        return {name: is_file for name, is_file in self._entries().items() if not name.endswith(self._ending)}

    def _entries(self) -> dict[str, bool]:
        """Whether each is a file."""
        return {
            name: entry.is_file for name, entry in self.store.list("").items() if not name.startswith(_OURS)
        }
