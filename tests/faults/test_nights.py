"""A short form of what `make soak` runs."""

import random

import pytest

from tests.faults.nights import run_nights


@pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")
def test_two_nights_end_with_each_key_once_though_the_coordinator_is_killed(victim, loom):
    faults = run_nights(victim, loom, 2, 2000, random.Random(3), [["coordinator"]])
    assert faults["coordinator"] == 4
