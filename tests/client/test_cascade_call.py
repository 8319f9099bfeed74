"""What `score` refuses or sends when it is given a cascade's options. None of it needs a server."""

import numpy as np
import pytest

import sparkloom as sl
from sparkloom import plans
from sparkloom.cascades import cascade_message


def message(agreement=0.9, **options):
    return cascade_message(agreement, options, plans.model_source)


def test_the_seed_goes_to_the_cascade_only_if_there_is_one():
    cascade, others = message(seed=0, confidence=None, choices=["a"])
    assert cascade.HasField("seed") and others == {"choices": ["a"]}
    assert not cascade.HasField("confidence") and not cascade.HasField("student")
    assert not message()[0].HasField("seed")
    assert message(None, seed=0, recall=None) == (None, {"seed": 0})


def test_a_class_keeps_its_type():
    recall = {"7": 0.9, np.int64(7): np.float32(0.5), np.True_: 0.8, np.str_('a"'): 0.7}
    sent = [(each.label, each.recall) for each in message(recall=recall)[0].recall]
    assert sent == [('"7"', 0.9), ("7", 0.5), ("true", 0.8), ('"a\\""', 0.7)]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"confidence": 0.9}, "confidence needs an agreement. Pass agreement=0.95"),
        ({"recall": {}}, "recall needs an agreement"),
        ({"student": "org/small"}, "student needs an agreement"),
        ({"agreement": 95}, "such as 0.95 for 95%, not 95"),
        ({"agreement": 1}, "must be below 1.*without an agreement"),
        ({"agreement": 0}, "agreement must be between 0 and 1"),
        ({"agreement": True}, "agreement must be a number"),
        ({"agreement": "0.95"}, "agreement must be a number"),
        ({"agreement": float("nan")}, "between 0 and 1"),
        ({"agreement": np.float32(0)}, "between 0 and 1"),
        ({"agreement": 0.9, "confidence": 99}, "confidence must be between 0 and 1"),
        ({"agreement": 0.9, "recall": 0.99}, "recall must be a dict"),
        ({"agreement": 0.9, "recall": {"fraud": 1.0}}, "The recall of 'fraud' must be below 1"),
        ({"agreement": 0.9, "recall": {"fraud": None}}, "must be a number"),
        ({"agreement": 0.9, "recall": {"fraud": "high"}}, "must be a number"),
        ({"agreement": 0.9, "recall": {("a", "b"): 0.9}}, "must be one class"),
        ({"agreement": 0.9, "seed": -1}, "seed must be a whole number"),
        ({"agreement": 0.9, "student": "./small"}, "is a path"),
        ({"agreement": 0.9, "student": 3}, "A model is a hub id"),
        ({"agrement": 0.9}, "Did you mean 'agreement'"),
    ],
)
def test_a_wrong_option_is_refused_before_the_server_is_asked(options, said):
    with pytest.raises(sl.PlanError, match=said):
        sl.Loom(None, None).score("large", [], to="file:///out", key="id", **options)
