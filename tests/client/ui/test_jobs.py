import re

import pytest
from playwright.sync_api import expect

import sparkloom as sl
from tests.client.ui.browsing import fields_of, follow, press, rows_of
from tests.routers import router
from tests.servers import until
from tests.topics import topic_rows


def listed(page):
    return [
        value.partition("/")[2]
        for value in page.locator("[name=job]").evaluate_all("a => a.map(e => e.value)")
    ]


def test_the_filters_list_what_python_lists(team, visit):
    page = visit("reader", "jobs")
    assert listed(page) == [job.id for job in team.loom.jobs()]
    page.get_by_role("link", name="Failed").click()
    page.wait_for_url("**status=failed")
    assert listed(page) == [team.failed.id]
    assert "NaN or infinite" in rows_of(page, "Jobs")[0][1]
    page.get_by_label("Search").fill("TOPICS")
    press(page, "Filter")
    assert listed(page) == []
    follow(page, "Succeeded 2")
    assert listed(page) == [team.second.id, team.first.id]
    page.get_by_label("Kind").select_option("Cascade")
    page.get_by_label("Search").fill("")
    press(page, "Filter")
    assert listed(page) == [team.cascade.id]


def test_a_jobs_page_draws_its_history(team, visit):
    page, history = visit("reader", f"jobs/{team.first.id[:8]}"), team.first.history()
    dots = page.locator("#chart-loss circle.series-0")
    assert dots.locator("title").all_text_contents() == [
        f"training, step {each['step']}: {each['loss']:.4g}" for each in history
    ]
    heights = dots.evaluate_all("dots => dots.map(dot => -dot.getBoundingClientRect().y)")
    by_height = sorted(range(len(history)), key=heights.__getitem__)
    assert by_height == sorted(range(len(history)), key=lambda place: history[place]["loss"])
    assert f"{history[-1]['metrics']['accuracy']:.4g}" in page.inner_text("#chart-accuracy .legend")
    assert fields_of(page.locator("#settings"))["optimizer.lr"] == "0.005"
    assert page.locator("#notes li").all_inner_texts() == team.first.notes
    follow(page, "Examples")
    assert page.locator(".example mark").all_inner_texts() == [e.trained[0] for e in team.first.examples()]
    follow(page, "Open topics:1")
    assert page.inner_text("h1").strip() == "topics:1"


def test_a_failed_job_shows_its_cause_and_its_log(team, visit):
    page = visit("reader", f"jobs/{team.failed.id}")
    assert team.failed.info()["failure"]["message"] in page.inner_text("#failure")
    follow(page, "Logs")
    shown, lines = page.locator(".log .text").all_text_contents(), team.failed.logs().splitlines()
    assert len(shown) == len(lines) > 3 and all(map(str.endswith, lines, shown))


def test_a_cascades_page_has_its_report(team, visit):
    report = team.cascade.report()
    assert f"Spared {report.spared_rows} of 300 calls" in visit(
        "writer", f"jobs/{team.cascade.id}"
    ).inner_text("#cascade")


def test_jobs_side_by_side_with_the_keyboard_alone(team, visit):
    page = visit("reader", "jobs")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()
    page.keyboard.press("/")
    page.keyboard.type("topics")
    with page.expect_navigation():
        page.keyboard.press("Enter")

    def tab_to(selector, key="Tab"):
        for _ in range(40):
            page.keyboard.press(key)
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to("#compare button")
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.validationMessage") == "Tick at least two jobs."
    for _ in range(2):
        tab_to("[name=job]")
        page.keyboard.press("Space")
    tab_to("#compare button", "Shift+Tab")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.locator("#chart-training-loss path").count() == 2
    rows = rows_of(page, "The jobs")
    differing = rows[rows.index(["Settings that differ"]) : rows.index(["Settings that are the same"])]
    assert ["epochs", "2", "3"] in differing and ["optimizer.lr", "0.00123456", "0.005"] in differing
    assert ["batch_size", "8", "8"] in rows and ["batch_size", "8", "8"] not in differing


def test_a_job_is_watched_live_cancelled_and_resumed(visit, endless):
    job = endless("watched")
    page = visit("writer", f"jobs/{job.id}")
    dots = page.locator("#chart-loss path.series-0")
    expect(dots).to_be_attached()
    page.locator("#rounds summary").click()
    expect(dots).not_to_have_attribute("d", dots.get_attribute("d"))
    expect(page.locator("#rounds summary")).to_be_focused()
    assert page.locator("#rounds table").is_visible()

    follow(page, "Cancel…")
    with page.expect_navigation():
        page.keyboard.press("Escape")
    assert job.status == "running"
    follow(page, "Cancel…")
    press(page, "Cancel the job")
    expect(page.locator("h1 .badge")).to_have_text("cancelled")
    assert job.status == "cancelled" and "told to stop" in page.inner_text("[role=status]")

    reader = visit("reader", f"jobs/{job.id}")
    assert reader.locator("#resume").count() == 0
    reader.goto(f"jobs/{job.id}/resume")
    press(reader, "Resume the job")
    assert "You are a reader" in reader.inner_text("#problem") and job.status == "cancelled"

    follow(page, "Resume…")
    step = job.info()["checkpoint_step"]
    assert (f"checkpoint at step {step:,}." if step else "starts again") in page.inner_text("main")
    press(page, "Resume the job")
    expect(page.locator("h1 .badge")).to_have_text("running")

    reader.goto(f"jobs/{job.id}")
    assert reader.locator("#cancel").count() == 0
    reader.goto(f"jobs/{job.id}/cancel")
    press(reader, "Cancel the job")
    assert "You are a reader" in reader.inner_text("#problem") and job.status == "running"


def test_the_queue_moves_and_an_admin_stops_a_tenants_job(team, visit, endless):
    page = visit("writer", "jobs")
    page.get_by_label(f"Compare topics {team.first.id[:8]}").check()
    page.get_by_label("Search").fill("half typed")
    ahead, behind = endless("ahead"), endless("behind")
    expect(page.locator("#queue tbody")).to_have_text(re.compile(r"^\s*1\s+behind\s.*quota", re.DOTALL))
    assert listed(page)[:2] == [behind.id, ahead.id]
    assert page.locator("[name=job]:checked").get_attribute("value") == f"support/{team.first.id}"
    assert page.get_by_label("Search").input_value() == "half typed"
    expect(page.get_by_label("Search")).to_be_focused()

    admin = visit("admin", "admin")
    expect(admin.locator("#stats dd").first).to_have_text("1 of 2")
    assert "support holds 1 slot" in admin.inner_text("#running")
    assert [row[:2] for row in rows_of(admin, "Running jobs")] == [["ahead", "support"]]
    assert [row[:3] for row in rows_of(admin, "Queue")] == [["1", "behind", "support"]]
    follow(admin, "ahead")
    follow(admin, "Examples")
    assert "Only its owner sees a job's data" in admin.inner_text("#examples")
    follow(admin, "Cancel…")
    press(admin, "Cancel the job")
    expect(admin.locator("h1 .badge")).to_have_text("cancelled")
    assert ahead.status == "cancelled" and admin.locator("#resume").count() == 0
    admin.goto(f"jobs/{ahead.id}/resume?owner=support")
    press(admin, "Resume the job")
    assert "An admin can only view or cancel it" in admin.inner_text("#problem")
    page.bring_to_front()
    expect(page.locator("#queue")).to_have_count(0)
    until(lambda: behind.status == "running")


def test_an_admin_filters_by_tenant_and_a_stranger_finds_nothing(team, visit):
    admin = visit("admin", "jobs")
    assert listed(admin) == []
    follow(admin, "All jobs")
    assert listed(admin) == [job.id for job in team.loom.jobs()]
    admin.get_by_label("Tenant").fill("research")
    press(admin, "Filter")
    assert listed(admin) == []
    stranger = visit("newcomer")
    for view in ("", "/logs", "/examples", "/cancel"):
        assert stranger.goto(f"jobs/{team.first.id}{view}?owner=support").status == 404


def test_a_scoring_job_is_resumed_with_a_higher_limit(team, visit):
    model = team.upload("fragile", router(broken="cat"))
    rows = [{"id": number, **row} for number, row in enumerate(topic_rows(30))]
    job = team.loom.score(model, rows, key="id", to=team.folder / "fragile", max_failed=1)
    with pytest.raises(sl.TooManyFailedError):
        job.wait(timeout=300, progress=False)
    page = visit("writer", f"jobs/{job.id}")
    assert f"sparkloom jobs failed-rows {job.id}" in page.inner_text("#failure")
    follow(page, "Resume…")
    page.get_by_label("Failed rows to accept").fill("1.5")
    press(page, "Resume the job")
    assert "a whole number of rows" in page.inner_text("#problem")
    page.get_by_label("Failed rows to accept").fill("20")
    press(page, "Resume the job")
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    broken = sum("cat" in row["text"].split() for row in rows)
    assert fields_of(page.locator("#facts"))["failed rows"] == str(broken)
    job.delete()
    expect(page.locator("#outage")).to_contain_text("This page is out of date. You have no job")
