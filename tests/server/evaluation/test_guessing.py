"""A model that is no better than guessing is called so, and one that has learned a little is not."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import one_hot

import sparkloom as sl
from benchmarks.bare_job import BareJob
from sparkloom_server.evaluation.classification import ClassMetrics, multi_label_tally, single_label_tally
from sparkloom_server.evaluation.detection import DetectionMetrics
from sparkloom_server.evaluation.entities import EntityMetrics, entity_tally
from sparkloom_server.evaluation.regression import RegressionMetrics, regression_tally
from sparkloom_server.evaluation.retrieval import RetrievalMetrics, retrieval_tally
from sparkloom_server.evaluation.tallies import add_tallies, tally_examples
from sparkloom_server.evaluation.tokens import TokenMetrics, token_sums, token_tally
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.training.validation import tally_sample
from tests.server.tasks.jobs import train
from tests.topics import tiny_encoder, topic_rows

ROWS = torch.arange(200)
NOISE = torch.randn(200, 2, 50, generator=torch.Generator().manual_seed(0))


def classes(guesses, truth):
    return ClassMetrics().guessing(single_label_tally(one_hot(guesses, 100).float(), truth))


def test_classes():
    truth = ROWS % 4
    assert "25.0% right, where chance gives 25.0%" in classes(ROWS * 0, truth)
    assert classes(ROWS // 50, truth)
    assert not classes(truth.where(ROWS < 50, 0), truth)
    assert not classes((ROWS % 77).where(ROWS < 20, 0), ROWS % 77)


def test_a_rare_class_is_not_hidden_by_a_high_accuracy():
    truth = (ROWS < 2).long()
    assert "99.0% right" in classes(ROWS * 0, truth)
    assert not classes(truth, truth)


def test_too_few_rows_or_a_single_class_tell_nothing():
    assert not classes(ROWS[:6] * 0, ROWS[:6] % 2)
    assert not classes(ROWS * 0, ROWS * 0)


def test_a_first_look_settles_only_what_is_far_from_guessing():
    def is_clear(right, rows=32):
        truth = ROWS[:rows] % 4
        guesses = truth.where(ROWS[:rows] < right, (truth + 1) % 4)
        return ClassMetrics().has_clearly_learned(single_label_tally(one_hot(guesses, 4).float(), truth))

    assert [is_clear(right) for right in (8, 16, 20, 32)] == [False, False, True, True]
    assert not is_clear(16, rows=16)
    for sureness, tokens, expected in (
        (9, 20, True),
        (9, 19, False),
        (1, 200, False),
        (torch.nan, 20, False),
    ):
        tally = token_tally(token_sums(one_hot(ROWS[:tokens] % 2, 50) * float(sureness), ROWS[:tokens] % 2))
        assert TokenMetrics().has_clearly_learned(tally) == expected


def test_the_two_looks_take_each_sampled_row_once(tmp_path):
    rows = topic_rows(150)
    job = BareJob(tmp_path, tiny_encoder(), rows)
    table = put_table(job.store, "rows", [put_block(job.store, "rows", pa.Table.from_pylist(rows))])
    model = job.replica("cpu").model
    first, second = (
        [tally_sample(job.store, table, model, part, 2, first_look=is_first) for part in range(2)]
        for is_first in (True, False)
    )
    assert [each["rows"] for each in first + second] == [16, 16, 48, 48]
    sampled = pa.Table.from_pylist(rows).take(np.linspace(0, 149, 128).astype(int))
    whole = tally_examples(model.task, model.engine, model.task.encode(sampled).examples)
    assert add_tallies(model.task, first + second) == pytest.approx(whole)


def detections(shift):
    boxes = [{"truth": [[0, 0, 0, 9, 9]], "found": [[0, shift, 0, shift + 9, 9, 1]]} for _ in range(20)]
    return {"images": boxes, "loss": 0}


TAGS, SETS = ROWS % 2, (NOISE[:, 0, :5] > 0.5).float()
DIGESTS = torch.stack([ROWS, ROWS + 200], 1)


@pytest.mark.parametrize(
    ("scorer", "tally", "guessed", "learned"),
    [
        (ClassMetrics(), lambda logits: multi_label_tally(logits, SETS), -1 - SETS, SETS - 0.5),
        (
            RegressionMetrics(),
            lambda values: regression_tally(values[:, None], ROWS.float()),
            ROWS * 0 + 100,
            ROWS / 2 + 50,
        ),
        (
            EntityMetrics(),
            lambda tags: entity_tally([(one_hot(tags, 2).float(), TAGS)], ["O", "B-city"]),
            TAGS * 0,
            TAGS.where(ROWS < 40, 0),
        ),
        (
            TokenMetrics(),
            lambda logits: token_tally(token_sums(logits, TAGS)),
            NOISE[:, 0],
            one_hot(TAGS, 50).float(),
        ),
        (
            RetrievalMetrics(20),
            lambda vectors: retrieval_tally(vectors, DIGESTS),
            NOISE,
            NOISE + NOISE[:, :1],
        ),
        (DetectionMetrics(), detections, 50, 1),
    ],
    ids=["several labels", "regression", "entities", "tokens", "retrieval", "detection"],
)
def test_other_kinds_of_score(scorer, tally, guessed, learned):
    assert scorer.guessing(tally(guessed))
    assert not scorer.guessing(tally(learned))


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"workers": 2}, "a sample of its own training rows"), ({"validation": 0.5}, "the validation data")],
)
def test_a_job_that_learned_nothing_warns_and_says_what_to_try(loom, options, rows):
    with pytest.warns(sl.TrainingWarning, match=f"no better than guessing: on {rows}") as caught:
        job, _ = train(
            loom, tiny_encoder(), topic_rows(90), task=sl.TextClassification(), learning_rate=1e-9, **options
        )
    [warning] = job.info()["warnings"]
    assert "Leave out learning_rate and max_steps" in warning
    assert warning in [str(each.message) for each in caught]
