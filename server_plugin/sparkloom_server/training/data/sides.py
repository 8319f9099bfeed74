"""Which rows validate a job.

A row validates if its key lies in the lowest `fraction` of all possible keys. That depends on nothing but
the row, so equal rows lie on one side, and stay there as the table grows. Rows are moved only where chance
has left a class or a small table with far too few on one side.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# So that few small classes count as having too many rows held out.
_SPARE_ROWS = 3


@dataclass(frozen=True)
class Groups:
    """Of rows with one key, in the order of their keys."""

    keys: np.ndarray
    rows: np.ndarray
    # The number of each group's rarest class.
    classes: np.ndarray
    # Whether the base model was trained on it, and whether it was moved to validate the base model.
    trained: np.ndarray
    moved: np.ndarray


def threshold(fraction: float) -> np.uint64:
    return np.uint64(min(int(fraction * 2**64), 2**64 - 1))


def choose_held(groups: Groups, fraction: float) -> np.ndarray:
    """Marks at least one group, unless there is only one or the base model was trained on all."""
    sides = _Sides(groups, fraction)
    classes, free_rows = groups.classes, groups.rows * ~groups.trained
    due = fraction * np.bincount(classes, free_rows)
    by_class = np.argsort(classes, kind="stable")
    starts = np.concatenate([[0], np.cumsum(np.bincount(classes))])
    # A class's shortage is not worth a move unless at least one row is due to it.
    least = np.where(due >= 1, due / 2, 0)
    for number in np.flatnonzero((sides.held_rows > sides.most) | (sides.held_rows < least)):
        members = by_class[starts[number] : starts[number + 1]]
        sides.release(members, int(number))
        sides.add(members, least[number] - sides.held_rows[number])
    sides.add(np.arange(len(classes)), due.sum() / 2 - sides.held_rows.sum())
    free = np.flatnonzero(~groups.trained)
    if not sides.held.any() and len(free) and len(classes) > 1:
        is_whole_class = np.bincount(classes)[classes[free]] == 1
        sides.held[free[np.lexsort((groups.rows[free], is_whole_class))[0]]] = True
    return sides.held


class _Sides:
    def __init__(self, groups: Groups, fraction: float) -> None:
        self._groups = groups
        self.held = ((groups.keys < threshold(fraction)) | groups.moved) & ~groups.trained
        # These two are by class. Training keeps at least half of its share, and so at least one row.
        self.held_rows = np.bincount(groups.classes, groups.rows * self.held)
        rows = np.bincount(groups.classes, groups.rows)
        self.most = np.minimum(rows * (1 + fraction) / 2, 2 * fraction * rows + _SPARE_ROWS)

    def release(self, members: np.ndarray, number: int) -> None:
        """Gives a class's surplus to training. The largest groups go first, so that few are moved."""
        held, rows = members[self.held[members]], self._groups.rows
        for group in held[np.argsort(rows[held], kind="stable")][::-1]:
            if self.held_rows[number] <= self.most[number]:
                return
            self.held[group] = False
            self.held_rows[number] -= rows[group]

    def add(self, members: np.ndarray, wanted: float) -> None:
        """The lowest keys go first, as they would with a larger fraction."""
        groups = self._groups
        for group in members[~(self.held[members] | groups.trained[members])] if wanted > 0 else ():
            number, rows = groups.classes[group], groups.rows[group]
            if self.held_rows[number] + rows <= self.most[number]:
                self.held[group] = True
                self.held_rows[number] += rows
                if (wanted := wanted - rows) <= 0:
                    return
