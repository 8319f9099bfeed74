import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa
import pytest

from sparkloom_protos.errors import CorruptFileError
from sparkloom_server.cascade.ledgers import ROW, Ledger, Sweep, Writer
from sparkloom_server.store.store import Store


@pytest.fixture
def ledger(tmp_path):
    return Ledger(Store(str(tmp_path)), "answers")


def entries(*rows):
    return pa.table({ROW: rows, "text": [f"row {row}" for row in rows]})


def rows_in(ledger):
    return [row for rows, _ in ledger.tables() for row in rows.tolist()]


def test_an_entry_is_in_the_store_when_keep_returns(ledger):
    with closing(Writer(ledger)) as writer:
        for row in range(20):
            writer.keep(entries(row))
            assert rows_in(ledger) == list(range(row + 1))


def test_many_threads_entries_end_in_one_file_each_once(ledger):
    with closing(Writer(ledger)) as writer, ThreadPoolExecutor(16) as threads:
        list(threads.map(writer.keep, map(entries, range(400))))
    assert len(ledger.pages()) == 1 and sorted(rows_in(ledger)) == list(range(400))


def test_a_sweep_finds_the_rows_of_any_ranges_in_files_that_overlap(ledger):
    chance = random.Random(0)
    kept = chance.sample(range(1000), 300)
    for rows in (kept[:100], sorted(kept[100:])[:100], sorted(kept[100:])[100:]):
        ledger.add(entries(*rows))
    sweep, borders = Sweep(ledger), sorted(chance.sample(range(1001), 30))
    for start, stop in zip(borders[::2], borders[1::2], strict=True):
        tables = sweep.within(start, stop)
        found = [
            each for places, table in tables for each in zip(places, table["text"].to_pylist(), strict=True)
        ]
        assert sorted(found) == [(row - start, f"row {row}") for row in sorted(kept) if start <= row < stop]


def test_a_changed_answer_is_not_read(ledger, tmp_path):
    file = tmp_path / ledger.add(entries(7))
    file.write_bytes(file.read_bytes().replace(b"row 7", b"row 8"))
    with pytest.raises(CorruptFileError):
        list(ledger.tables("text"))
