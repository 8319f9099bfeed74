import math

import pytest

from sparkloom_server.inference.scoring import chunks


def sizes(seconds_for, *, on_gpu, loading=0, most=8192):
    """Of the chunks of 30,000 rows."""
    times, found = [], []
    for start, stop in chunks(5, 30_005, most, on_gpu=on_gpu, clock=lambda: sum(times)):
        assert start == 5 + sum(found)
        times.append(seconds_for(stop - start) + (0 if found else loading))
        found.append(stop - start)
    assert sum(found) == 30_000
    return found


def generating(rows):
    return 6 * math.ceil(rows / 256)


@pytest.mark.parametrize("loading", [0, 100])
def test_a_gpu_that_generates_gets_several_rows_for_each_place(loading):
    assert sizes(generating, on_gpu=True, loading=loading)[:7] == [64, 64, 128, 256, 512, 1024, 1024]


def test_a_slow_cpu_keeps_small_chunks():
    assert max(sizes(generating, on_gpu=False)) == 64


@pytest.mark.parametrize(("seconds_a_row", "largest"), [(0.02, 256), (1, 128)])
def test_a_gpu_that_gains_nothing_from_more_rows_still_gives_way_soon(seconds_a_row, largest):
    assert max(sizes(lambda rows: rows * seconds_a_row, on_gpu=True, loading=100)) == largest


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("most", "first"), [(8192, [64, 256, 1024, 4096, 8192]), (3, [3] * 5)])
def test_quick_chunks_grow_up_to_the_limit(on_gpu, most, first):
    assert sizes(lambda _: 0, on_gpu=on_gpu, most=most)[:5] == first
