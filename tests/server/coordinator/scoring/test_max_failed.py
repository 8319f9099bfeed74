import pytest

import sparkloom as sl
from tests.server.coordinator.scoring.outputs import ROWS, ended
from tests.servers import contents_of

pytestmark = pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")


def texts(loom, rows, bad):
    return loom.spark.range(0, rows, 1, 1).selectExpr("id", f"IF({bad}, null, 'cat ' || id) AS text")


def test_one_row_too_many_fails_the_job_and_a_larger_limit_lets_it_end(loom, output):
    output.add(texts(loom, 200, "false"))
    # 0.29 * 100 is just under 29 in floating point. The 200 old rows allow no more.
    job = output.submit(texts(loom, 300, "id >= 270"), incremental=True, max_failed=0.29)
    message = (
        r"30 of the 100 new row.*allows 29\..*Nothing was written.*An input is null\. .*larger max_failed"
    )
    with pytest.raises(sl.TooManyFailedError, match=message):
        ended(job)
    assert (job.status, len(output.ids()), job.failed_rows().count()) == ("failed", 200, 30)
    ended(job.resume(max_failed=30))
    assert output.ids() == list(range(270))


def test_it_stops_as_soon_as_the_limit_is_passed_and_overwrites_nothing(loom, folder):
    ended(folder.submit(ROWS[:5]))
    before = contents_of(folder.path)
    job = folder.submit(texts(loom, 400_000, "id % 2 = 0"), overwrite=True, max_failed=10)
    with pytest.raises(sl.TooManyFailedError, match="The job stopped after"):
        ended(job)
    assert job.info()["step"] < 200_000
    assert before.items() <= contents_of(folder.path).items() and folder.ids() == list(range(5))
    ended(folder.submit(texts(loom, 100, "id = 0"), overwrite=True, max_failed=0.01))
    assert folder.ids() == list(range(100))
    assert [path.name for path in folder.path.glob("_*")] == ["_SUCCESS"]


@pytest.mark.parametrize("limit", [-0.1, 1.5, float("nan"), "1%"])
def test_a_limit_that_is_neither_a_share_nor_a_count_is_refused(folder, limit):
    with pytest.raises(sl.PlanError, match="max_failed"):
        folder.submit(ROWS, max_failed=limit)
