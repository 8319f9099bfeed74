"""Jobs of two servers on one folder. Only the folder tells each of the other."""

import pytest

import sparkloom as sl
from sparkloom_server.coordinator.scoring.output import Output
from sparkloom_server.store.pieces import Piece
from sparkloom_server.store.store import Store


def drafted(output, start):
    return [Piece(start, start + 1, output.store.put(output.drafts, b"rows").path, 0, 0)]


class Overtaken(Store):
    """A rival claims the folder just before this job's next move."""

    def move(self, source, target):
        self.rival.claim()
        self.seen = self.rival.earlier_files()
        super().move(source, target)


def test_a_job_shows_nothing_that_a_later_one_has_not_seen(tmp_path):
    first, second = (Output(Store(str(tmp_path)), "out", letter * 32) for letter in "ab")
    first.claim()
    first.keep(drafted(first, 0), in_view=True)
    first.keep(drafted(first, 1), in_view=False)
    second.claim()
    seen = second.earlier_files()
    first.show_held()
    with pytest.raises(sl.BusyError, match="taken over"):
        first.keep(drafted(first, 2), in_view=True)
    assert second.earlier_files() == seen and len(seen) == 1


def test_not_even_if_the_later_one_comes_between_the_check_and_the_move(tmp_path):
    store = Overtaken(str(tmp_path))
    first, store.rival = Output(store, "out", "a" * 32), Output(Store(str(tmp_path)), "out", "b" * 32)
    first.claim()
    with pytest.raises(sl.StoreError):
        first.keep(drafted(first, 0), in_view=True)
    assert store.rival.earlier_files() == store.seen == []
