"""`mistakes` uses nothing that a confined tenant is refused."""

import pytest

import sparkloom as sl
from tests.topics import tiny_classifier


def test_a_tenant_finds_mistakes(building):
    model = building["ada"].upload(tiny_classifier(), name="judging", progress=False)
    with pytest.warns(sl.EvaluationWarning, match="1 of 2 rows have a label that the model lacks"):
        found = model.mistakes({"text": ["cat", "dog"], "label": ["animals", "plants"]})
    assert [row.label for row in found.collect()] == ["plants", "animals"]
