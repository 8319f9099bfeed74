"""The pager, against plain slicing of a sorted list."""

import base64
import random

import pytest

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.jobs_pb2 import JobListing
from sparkloom_server.coordinator.api.paging import page_of


def page(entries, size, token=None):
    return page_of(entries, lambda entry: entry, JobListing(page={"size": size, "token": token}))


def some(chance, count):
    """Times repeat, so that the rest of a key has to decide."""
    times = [-chance.uniform(1e9, 2e9) for _ in range(1 + count // 3)]
    return {
        (chance.choice(times), chance.choice(["", 'é/"', "票"]), chance.getrandbits(40)) for _ in range(count)
    }


@pytest.mark.parametrize("seed", range(30))
def test_pages_are_slices_both_ways(seed):
    chance = random.Random(seed)
    entries, size = some(chance, chance.randrange(40)), chance.randint(1, 12)
    ordered, starts = sorted(entries), range(0, max(1, len(entries)), size)
    info = None
    for start in starts:
        shown, info = page(entries, size, info and info.next)
        assert (shown, info.skipped, info.total) == (ordered[start : start + size], start, len(ordered))
        assert (bool(info.previous), bool(info.next)) == (start > 0, start != starts[-1])
    for start in reversed(starts[:-1]):
        shown, info = page(entries, size, info.previous)
        assert (shown, info.skipped) == (ordered[start : start + size], start)
    assert not info.previous


@pytest.mark.parametrize("way", ["next", "previous"])
@pytest.mark.parametrize("seed", range(30))
def test_entries_that_come_and_go_make_no_other_repeat_or_be_missed(seed, way):
    chance = random.Random(seed)
    entries = some(chance, 60)
    seen, info = page(entries, 5) if way == "next" else page(entries, 5, page(entries, 55)[1].next)
    stayed = set(entries)
    while token := getattr(info, way):
        stayed -= (gone := set(chance.sample(sorted(entries), min(len(entries), chance.randrange(8)))))
        entries = entries - gone | some(chance, chance.randrange(4))
        shown, info = page(entries, chance.randint(1, 9), token)
        assert shown == sorted(entries)[info.skipped : info.skipped + len(shown)]
        seen = seen + shown if way == "next" else shown + seen
    assert seen == sorted(set(seen)) and stayed <= set(seen)


def test_a_page_whose_entries_have_all_gone_leads_back():
    entries = [(number,) for number in range(4)]
    shown, info = page(entries[:2], 2, page(entries, 2)[1].next)
    assert (shown, info.next, page(entries[:2], 2, info.previous)[0]) == ([], "", entries[:2])


def test_no_page_is_all_and_a_size_of_0_only_counts():
    entries = [(number,) for number in range(1500)]
    shown, info = page_of(reversed(entries), lambda entry: entry, JobListing())
    assert (shown, info.total, info.next) == (entries, 1500, "")
    shown, info = page(entries, 0)
    assert (shown, info.total, info.next) == ([], 1500, "")


@pytest.mark.parametrize(
    "token",
    [
        *("x", "not base64!", "é"),
        *(
            base64.urlsafe_b64encode(text).decode()
            for text in (b"\xff", b"{}", b"[true,[null]]", b'[true,["a"]]', b"[true,[1e999]]", b"[" * 3000)
        ),
    ],
    ids=lambda token: token[:20],
)
def test_a_malformed_token_is_refused(token):
    with pytest.raises(PlanError, match="page token"):
        page([(1,), (2,)], 1, token)
