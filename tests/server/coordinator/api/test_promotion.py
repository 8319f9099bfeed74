"""An alias moves on evidence or not at all, and a version keeps what was measured of it."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pyspark.sql import functions as F

import sparkloom as sl
from sparkloom.data.tables import as_arrow
from tests.routers import router, tickets, weak_router
from tests.server.tasks.jobs import train
from tests.servers import until

ROWS = tickets(90)


@pytest.fixture
def release(loom):
    """A weak version is in production, and `next` stores another."""
    name = f"router-{uuid.uuid4().hex[:8]}"

    def store(folder):
        return loom.upload(folder, name=name, progress=False)

    def history():
        return next(each["history"] for each in loom.aliases() if each["name"] == f"{name}@production")

    (first := store(weak_router())).set_alias("production")
    return SimpleNamespace(first=first, next=store, alias=f"{name}@production", history=history)


def held_at(loom, gate):
    """Rows that a query reads only once the file `gate` is there. It makes `gate`.reached."""

    def wait(batches):
        import time

        gate.with_suffix(".reached").touch()
        while not gate.exists():
            time.sleep(0.05)
        yield from batches

    frame = loom.spark.createDataFrame(as_arrow(ROWS)).coalesce(1)
    return frame.mapInArrow(wait, frame.schema)


def test_a_better_version_is_promoted_and_the_history_keeps_why(loom, release):
    candidate = release.next(router())
    comparison = candidate.set_alias("production", if_better_on=ROWS, note="week 12", metric="loss")
    assert (loom.model(release.alias).version, candidate.aliases) == (2, ["production"])
    baseline, figure = comparison.figures[:2]
    assert figure["high"] < 0
    assert release.history()[-1]["evidence"] == {
        **{name: figure[name] for name in ("metric", "value", "rows", "difference", "low", "high")},
        **{"baseline_version": 1, "baseline_value": baseline["value"], "fingerprint": comparison.fingerprint},
    }
    assert candidate.set_alias("production", if_better_on=ROWS) is None
    loom.rollback(release.alias, note="complaints")
    assert [(each["note"], bool(each["evidence"])) for each in release.history()] == [
        (None, False),
        ("week 12", True),
        ("complaints", False),
    ]
    assert release.first.results()[0].to_dict() == candidate.results()[0].to_dict() == comparison.to_dict()


@pytest.mark.parametrize(
    ("folder", "rows", "words"),
    [
        (weak_router, ROWS, "is not clearly better than"),
        (lambda: router("ada", "bob", "paris", "rome"), ROWS, "is worse than"),
        (router, ROWS[:9] * 30, "at least 20 different inputs"),
        (lambda: router(broken="likes"), ROWS, "fails on .* that .* answers"),
    ],
)
def test_any_other_is_refused_with_the_comparison(loom, release, folder, rows, words):
    with pytest.raises(sl.NotBetterError, match=f"stays at version 1.*{words}") as caught:
        release.next(folder()).set_alias("production", if_better_on=rows, force=True)
    assert caught.value.comparison.report() in str(caught.value)
    assert len(release.history()) == 1


def test_rows_that_a_version_was_trained_on_are_no_evidence(loom, release):
    options = {"task": sl.TextClassification(), "optimizer": sl.SGD(lr=1e-6)}
    _, candidate = train(loom, router(), ROWS, name=release.first.name, **options)
    with pytest.raises(sl.NotBetterError, match="No row is left to compare on"):
        candidate.set_alias("production", if_better_on=ROWS)
    with pytest.warns(
        sl.EvaluationWarning, match="90 of 150 rows were left out, since a version was trained"
    ):
        comparison = candidate.set_alias("production", if_better_on=[*ROWS, *tickets(60, seed=2)])
    assert comparison.figures[0]["rows"] == 60


def test_an_alias_without_a_version_is_set_and_the_version_measured(loom, release):
    with pytest.raises(sl.PlanError, match="Pass if_better_on="):
        release.first.set_alias("canary", metric="f1")
    assert release.first.set_alias("canary", if_better_on=ROWS).models == [f"{release.first.name}:1"]
    assert release.first.aliases == ["canary", "production"]


def test_an_alias_that_moved_meanwhile_is_left_even_if_it_has_moved_back(loom, release, tmp_path):
    candidate, other, gate = release.next(router()), release.next(router("cat")), tmp_path / "gate"
    with ThreadPoolExecutor() as pool:
        try:
            promotion = pool.submit(candidate.set_alias, "production", if_better_on=held_at(loom, gate))
            until(gate.with_suffix(".reached").exists)
            other.set_alias("production")
            loom.rollback(release.alias)
        finally:
            gate.touch()
        with pytest.raises(sl.SparkloomError, match="was changed while the versions were compared"):
            promotion.result()
    assert [each["version"] for each in release.history()] == [1, 3, 1]


def test_a_promotion_that_is_interrupted_changes_nothing(loom, release, tmp_path):
    candidate, gate = release.next(router()), tmp_path / "gate"

    def promote():
        loom.spark.addTag(tmp_path.name)
        candidate.set_alias("production", if_better_on=held_at(loom, gate))

    with ThreadPoolExecutor() as pool:
        try:
            promotion = pool.submit(promote)
            until(gate.with_suffix(".reached").exists)
            assert loom.spark.interruptTag(tmp_path.name)
            with pytest.raises(sl.SparkloomError, match=r"(?i)cancel"):
                promotion.result(60)
        finally:
            gate.touch()
    assert len(release.history()) == 1


def test_a_version_keeps_its_latest_results_until_it_is_deleted(loom, server, release):
    model, frame = release.next(router()), loom.spark.createDataFrame(as_arrow(ROWS))
    sliced = model.evaluate(frame.withColumn("size", F.length("text") % 2), by="size")
    model.evaluate(ROWS[:5])
    again = model.evaluate(ROWS[4::-1])
    newest, oldest = model.results()
    assert (newest.fingerprint, newest.created_at) == (again.fingerprint, again.created_at)
    assert (oldest, oldest.slices, oldest.by) == (sliced, sliced.slices, "size") and list(oldest.slices) == [
        0,
        1,
    ]
    [file] = server.store.rglob(f"results/{model.id}.json")
    model.delete()
    assert model.evaluate(ROWS[:5]) == again and not file.exists()
