import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from sparkloom_server.cascade import learning
from sparkloom_server.cascade.certificate import FAILED, UNASKED, Promise
from sparkloom_server.cascade.learning import Outlook, Pool, Student, learn, risks
from sparkloom_server.tasks.heads.probe import Probe
from tests.server.cascade.simulation import finish, settle, teach

USUAL, WIDTH = Promise(0.95), 12


def groups(rows, seed=0, *, shares=(0.25,) * 4, spread=0.55, noise=0.01):
    """A cloud of rows for each class, in the same places for every seed."""
    chance = np.random.default_rng(seed)
    truth = chance.choice(len(shares), rows, p=shares)
    vectors = 2 * np.eye(WIDTH)[truth] + chance.normal(0, spread, (rows, WIDTH))
    truth = np.where(chance.random(rows) < noise, chance.choice(len(shares), rows, p=shares), truth)
    return vectors.astype(np.float32), truth


def outcomes(vectors, truth, teaching, promise=USUAL):
    return [finish(vectors, truth, teaching, promise, seed) for seed in range(10)]


def spared(*arguments):
    return np.mean([each.spared for each in outcomes(*arguments)])


@pytest.fixture(scope="module")
def first_night():
    return teach(*groups(4000), 4, USUAL, 0)


def test_it_spares_most_calls_and_stops_by_itself(first_night):
    assert spared(*groups(4000), first_night) > 0.8
    assert len(first_night.asked) < 500 and first_night.rounds <= 5


def test_it_spares_more_than_as_many_random_answers_would():
    shares, promise = 0.7 ** np.arange(12), Promise(0.97)
    vectors, truth = groups(4000, shares=shares / shares.sum(), spread=0.6)
    teaching = teach(vectors, truth, 12, promise, 0)
    answers = np.where(np.arange(4000) < len(teaching.asked), truth, UNASKED)
    lesson = learn(Pool(vectors, answers, 12, 4000), promise, None, [], 0)
    at_random = replace(teaching, lesson=lesson, asked=np.arange(len(teaching.asked)))
    assert spared(vectors, truth, teaching, promise) > spared(vectors, truth, at_random, promise) + 0.02


def test_the_rate_is_about_the_best_in_hindsight(first_night):
    vectors, truth = groups(4000)
    rest = np.delete(np.arange(4000), first_night.asked)
    logits, outlook = first_night.lesson.student.probe.logits(vectors[rest]), first_night.lesson.outlook
    order, chance = np.argsort(risks(logits, outlook)), np.random.default_rng(0)

    def mean_spared(rate):
        trial = truth, rest[order], logits.argmax(axis=1)[order], rate, USUAL, chance
        return np.mean([settle(*trial).spared for _ in range(50)])

    assert mean_spared(outlook.rate) > max(map(mean_spared, (0.02, 0.04, 0.06, 0.1, 0.2))) - 0.025


def test_vectors_need_no_particular_scale_or_origin():
    vectors, truth = groups(4000)
    moved = vectors * 1000 + 50_000
    assert spared(moved, truth, teach(moved, truth, 4, USUAL, 0)) > 0.8


def test_it_learns_classes_that_no_line_divides():
    vectors, truth = groups(3000, spread=0.4)
    vectors[:, :4] *= np.random.default_rng(1).choice([-1, 1], (3000, 1))
    assert spared(vectors, truth, teach(vectors, truth, 4, USUAL, 0)) > 0.75


def test_a_round_can_be_repeated_and_what_it_gives_can_be_stored():
    vectors, truth = groups(600)
    pool = Pool(vectors, np.where(np.arange(600) < 60, truth, UNASKED), 4, 600)
    one, other = (learn(pool, Promise(0.9, recall={2: 0.9}), None, [Outlook(0, 0)], 7) for _ in range(2))
    probe = one.student.probe
    assert one.ask.tolist() == other.ask.tolist() and probe.to_bytes() == other.student.probe.to_bytes()
    assert Outlook(**json.loads(json.dumps(asdict(one.outlook), allow_nan=False))) == other.outlook
    read = Probe.from_bytes(probe.to_bytes())
    assert (read.taught, read.error) == (60, probe.error)
    np.testing.assert_allclose(logits := read.logits(vectors), probe.logits(vectors), atol=1e-4)
    assert risks(logits, one.outlook)[:7].tolist() == risks(logits[:7], one.outlook).tolist()


@pytest.mark.parametrize("floor", [[0.1], [0.6, 0.6], [-0.1, 0.1], [np.nan, 0]])
def test_a_probe_with_an_impossible_floor_is_refused(floor):
    with pytest.raises(ValueError, match="floor"):
        Probe.from_bytes(Probe(np.eye(2), np.zeros(2), floor=np.array(floor)).to_bytes())


def test_a_student_expects_about_the_mistakes_that_it_makes(first_night):
    probe, (vectors, truth) = first_night.lesson.student.probe, groups(20_000, 1)
    # With a few hundred answers, it errs on the side of caution.
    assert 0.8 < probe.error / np.mean(probe.logits(vectors).argmax(axis=1) != truth) < 3


def test_a_larger_table_is_worth_more_answers_and_a_smaller_share_as_its_sample():
    vectors, truth = groups(3000, spread=0.6)
    small, large = (teach(vectors, truth, 4, USUAL, 0, rows=rows) for rows in (3000, 50_000_000))
    assert len(large.asked) > 2 * len(small.asked)
    assert 0 < large.lesson.outlook.rate < small.lesson.outlook.rate / 10


def test_a_student_that_is_good_enough_stops_in_a_huge_table_too():
    teaching = teach(*groups(5000, spread=0.2), 4, USUAL, 0, rows=50_000_000)
    assert len(teaching.asked) < 500 and 0 < teaching.lesson.outlook.rate * 50_000_000 < 2000


@pytest.mark.parametrize("rows", [3000, 50_000_000])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.7, 0.2, 0.1), (0.1,) * 10])
def test_a_useless_student_is_soon_given_up_but_still_tested(shares, rows):
    teaching = teach(*groups(3000, shares=shares, noise=1), len(shares), USUAL, 0, rows=rows)
    assert teaching.rounds <= 4 and teaching.lesson.outlook.rate > 0


@pytest.mark.parametrize(("share", "least"), [(0.02, 0.45), (0.25, 0.65)])
def test_a_filter_keeps_its_class_and_still_spares_calls(share, least):
    vectors, truth = groups(8000, shares=(1 - share, share), spread=0.6)
    promise = Promise(0.95, recall={1: 0.9})
    teaching, careless = (teach(vectors, truth, 2, each, 0) for each in (promise, USUAL))
    found = outcomes(vectors, truth, teaching, promise)
    assert np.mean([each.spared for each in found]) > least and min(each.recall(1) for each in found) >= 0.9
    assert teaching.lesson.outlook.rate > 1.5 * careless.lesson.outlook.rate
    assert share > 0.1 or np.mean(truth[teaching.asked]) > 2 * share


def test_a_row_that_may_be_of_a_promised_class_is_riskier():
    logits = np.log([[0.9, 0.09, 0.01], [0.9, 0.01, 0.09], [0.01, 0.09, 0.9]])
    assert np.ptp(risks(logits, Outlook(0, 0))) < 1e-9
    assert np.argsort(risks(logits, Outlook(0, 0, [2], [20.0]))).tolist() == [2, 0, 1]


def test_the_search_for_a_promised_class_that_never_comes_ends():
    assert teach(*groups(3000), 5, Promise(0.95, recall={4: 0.9}), 0).rounds <= 9


def test_a_usual_night_keeps_the_student_and_asks_nothing(first_night):
    earlier = first_night.lesson.student
    for student in (earlier, Student(earlier.probe, np.zeros((0, 0), np.float32), np.zeros(0, int))):
        night = teach(*groups(4000, 1), 4, USUAL, 1, student)
        assert night.rounds == 0 and night.lesson.student is student
        assert spared(*groups(4000, 1), night) > 0.85


def test_a_large_night_is_checked_and_a_large_model_that_changed_its_mind_is_learned_anew(first_night):
    earlier, (vectors, truth) = first_night.lesson.student, groups(10_000, 1)
    usual, changed = (teach(vectors, each, 4, USUAL, 1, earlier) for each in (truth, (truth + 1) % 4))
    assert usual.lesson.student is earlier and len(usual.asked) == 50
    assert spared(vectors, (truth + 1) % 4, changed) > 0.8


@pytest.mark.parametrize("with_examples", [True, False])
def test_a_new_class_is_learned_and_the_old_ones_are_not_forgotten(with_examples):
    earlier = teach(*groups(4000), 5, USUAL, 0).lesson.student
    if not with_examples:
        earlier = Student(earlier.probe, np.zeros((0, 0), np.float32), np.zeros(0, int))
    vectors, truth = groups(4000, 1, shares=(0.2,) * 5)
    night = teach(vectors, truth, 5, USUAL, 1, earlier)
    assert spared(vectors, truth, night) > 0.75
    assert len(night.lesson.student.labels) == len(night.asked) + len(earlier.labels)


def test_a_tiny_first_night_is_made_up_for_and_the_examples_are_bounded(monkeypatch):
    earlier, table = teach(*groups(20), 4, USUAL, 0).lesson.student, groups(4000, 1)
    assert spared(*table, teach(*table, 4, USUAL, 1, earlier)) > 0.8
    monkeypatch.setattr(learning, "MOST_EXAMPLES", 210)
    night = teach(*table, 4, USUAL, 1, earlier)
    assert len(night.asked) == len(night.lesson.student.labels) == len(night.lesson.student.vectors) == 210


def odd_tables():
    vectors, truth = groups(600)
    broken, few = vectors.copy(), np.arange(600) % 10 == 0
    broken[few, 0], broken[1::50, 1] = np.nan, np.inf
    yield from ((f"{rows} rows", vectors[:rows], truth[:rows], 4, 0) for rows in (0, 1, 2, 20))
    yield "one class", vectors, truth * 0, 1, 0.7
    yield "one class seen", vectors, truth * 0 + 2, 4, 0.6
    yield "classes never seen", vectors[:400], truth[:400] * 1000, 4096, 0.3
    yield "a class a row", vectors[:100], np.arange(100), 4096, 0
    yield "constant vectors", vectors * 0 + 3, truth, 4, 0
    yield "few different vectors", np.eye(4, dtype=np.float32)[truth], truth, 4, 0.7
    yield "one dimension", np.float32(truth[:, None] > 1), truth // 2, 2, 0.7
    yield "vectors that are not finite", broken, truth, 4, 0.3
    yield "some failures", vectors, np.where(np.arange(600) % 100, truth, FAILED), 4, 0.4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("table", list(odd_tables()), ids=lambda table: table[0])
def test_odd_tables(table):
    _, vectors, truth, classes, least = table
    for promise in (Promise(0.95, recall={0: 0.9}), USUAL):
        teaching = teach(vectors, truth, classes, promise, 0)
        student, outlook = teaching.lesson.student, teaching.lesson.outlook
        assert json.dumps(asdict(outlook), allow_nan=False) and 0 <= outlook.rate < 1
        if len(truth):
            logits = student.probe.logits(vectors)
            assert logits.shape == (len(truth), classes) and logits.dtype == np.float32
            assert np.isfinite(logits).all() and np.isfinite(risks(logits, outlook)).all()
            assert teach(vectors, truth, classes, promise, 1, student).lesson.student
    assert not least or spared(vectors, truth, teaching) > least


def test_a_large_model_that_always_fails_is_soon_left_alone(first_night):
    vectors, failures = groups(3000)[0], np.full(3000, FAILED)
    teaching = teach(vectors, failures, 4, USUAL, 0)
    assert (teaching.rounds, teaching.lesson.student, teaching.lesson.outlook.rate) == (2, None, 0)
    earlier = first_night.lesson.student
    teaching = teach(vectors[:, ::-1], failures, 4, USUAL, 0, earlier)
    assert teaching.rounds <= 2 and teaching.lesson.student is earlier
