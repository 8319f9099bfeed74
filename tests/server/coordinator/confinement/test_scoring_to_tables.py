"""A job writes its table after its tenant has gone, and has that tenant's rights and no more."""

from pathlib import Path

import pytest

import sparkloom as sl
from tests.server.coordinator.confinement.routes import routes
from tests.server.coordinator.scoring.outputs import ROWS, Folder, Table, ended
from tests.server.coordinator.scoring.test_tables import PREDICTION

pytestmark = pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")


def add(s, **to):
    return s.loom.score(s.model, ROWS[:3], key="id", incremental=True, **to)


def define(s, name, folder):
    """As the operator would."""
    s.building["trusted"].spark.sql(
        f"CREATE TABLE {name} (id bigint, {PREDICTION}) USING parquet LOCATION '{folder}'"
    )


ROUTES = {
    "bob's table": lambda s: add(s, to_table="bobs.plain"),
    "a new table in bob's database": lambda s: add(s, to_table="bobs.made"),
    "the operator's table": lambda s: add(s, to_table="default.operators"),
    "a table that she may only read": lambda s: add(s, to_table="adas.lent"),
    "a table with a partition outside": lambda s: add(s, to_table="adas.strayed"),
    "a folder with a link to a file": lambda s: add(
        s, to=s.plant({"part.parquet": Path(s.outside, "parquet/part.parquet")})
    ),
    "a folder with a link for its failed rows": lambda s: add(s, to=s.plant({"_failed": Path(s.outside)})),
}


@pytest.mark.parametrize("route", routes(ROUTES))
def test_it_is_refused(trial, route):
    trial.refuses(route, keeping="bobs")


def test_her_own_table_and_folder_grow(trial):
    s = trial.scene
    s.enter("ada", "writer")
    for output in (Table(s.loom, s.model, "adas.scored"), Folder(s.loom, s.model, Path(s.fresh))):
        output.add(ROWS[:3])
        job = output.add([*ROWS[:5], {"id": 9, "text": None}])
        assert (output.ids(), job.failed_rows().head().id) == (list(range(5)), 9)
        assert all(file.startswith(f"file://{s.own}/") for file in job.wait().inputFiles())
    s.clear()


def test_her_rights_are_checked_again_when_the_rows_are_written(trial):
    s = trial.scene
    s.enter("ada", "writer")
    job = Table(s.loom, s.model, "adas.scored").submit([ROWS[0], {"id": 9, "text": None}], max_failed=0)
    with pytest.raises(sl.TooManyFailedError):
        ended(job)
    s.spark.sql("DROP TABLE adas.scored")
    define(s, "adas.scored", f"{s.library}/scored")
    with pytest.raises(sl.NotAllowedError, match="allowedRoots"):
        ended(job.resume(max_failed=1))
    assert not list(Path(s.library, "scored").rglob("*.parquet"))
    s.clear()
