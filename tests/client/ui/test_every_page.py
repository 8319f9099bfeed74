"""What holds for every page, whoever looks at it."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from sparkloom.ui import serving
from tests.client.ui.browsing import LAPTOP, NARROW
from tests.client.ui.team import MARKUP


def pages_of(team, user):
    """From each view to an address of it, and the heading there. An admin looks at the team's things."""
    whose = "?owner=support" * (user == "admin")
    first, failed, theirs = team.first.id, team.failed.id, "support/" * (user == "admin")
    return {
        "jobs.home": ("", "Jobs"),
        "jobs.listing": ("jobs", "Jobs"),
        "jobs.overview": (f"jobs/{first}{whose}", "topics succeeded"),
        "jobs.examples": (f"jobs/{first}/examples{whose}", "topics succeeded"),
        "jobs.logs": (f"jobs/{failed}/logs{whose}", "diverges failed"),
        "jobs.cancel": (f"jobs/{first}/cancel{whose}", "Cancel topics?"),
        "jobs.resume": (f"jobs/{team.cascade.id}/resume{whose}", f"Resume {team.cascade.name}?"),
        "jobs.compare": (f"compare?job=support/{first}&job=support/{failed}", "2 jobs side by side"),
        "models.listing": ("models?shared=1", "Models"),
        "models.family": (f"models/router{whose}", f"{theirs}router"),
        "models.version": (f"models/topics/1{whose}", "topics:1"),
        "aliases.promote": (f"models/router/1/promote{whose}", "Promote router:1 to production?"),
        "aliases.rollback": (
            f"models/router/aliases/production/rollback{whose}",
            f"Roll back {theirs}router@production?",
        ),
        "functions.listing": ("functions", "Functions"),
        "functions.endpoints": ("endpoints", "Endpoints"),
        "usage.over_time": ("usage", "Usage"),
    }


ADMINS_PAGES = {
    "usage.cluster": ("admin", "Cluster"),
    "jobs.of_all": ("admin/jobs", "Every tenant's jobs"),
    "usage.of_all": ("admin/usage", "Every tenant's usage"),
}


def test_these_tests_know_every_page(team):
    serving._add_pages(app := serving._application(team.loom), "/console")
    views = {rule.endpoint for rule in app.url_map.iter_rules() if "GET" in rule.methods}
    assert views - {"static"} == {*pages_of(team, "writer"), *ADMINS_PAGES}


@pytest.mark.parametrize("user", ["writer", "reader", "admin"])
def test_each_page_opens_and_users_markup_stays_text(team, visit, user):
    page = visit(user)
    for path, heading in (pages_of(team, user) | ADMINS_PAGES).values():
        status = page.goto(path).status
        if path.startswith("admin") and user != "admin":
            assert (status, page.inner_text("h1")) == (403, "Not allowed")
            assert "admin" in page.inner_text("#problem")
        else:
            assert (status, page.inner_text("h1").strip()) == (200, heading), path
        assert page.locator("main img[src], main i:not([class]), main script").count() == 0, path
    assert page.get_by_role("link", name="All jobs").count() == (user == "admin")


def test_markup_shows_as_it_was_typed(team, visit):
    page = visit("writer")
    for path in (f"jobs/{team.first.id}/examples", "models/topics/1", "models/router", "endpoints"):
        page.goto(path)
        assert MARKUP in page.inner_text("main"), path
    page.goto("jobs")
    page.get_by_label("Search").fill(MARKUP)
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_role("heading", name="No job matches")).to_be_visible()
    assert page.get_by_label("Search").input_value() == MARKUP
    page.goto("jobs/<img src=x onerror=alert(1)>")
    assert "<img src=x onerror=alert(1)>" in page.inner_text("#problem")


@pytest.mark.parametrize(("scheme", "viewport"), [("light", LAPTOP), ("dark", NARROW)])
def test_each_page_fits_its_window_and_passes_axe(team, visit, scheme, viewport):
    more = [f"jobs/{team.cascade.id}", "models/router/2", "jobs/none"]
    paths = {
        "writer": [*(path for path, _ in pages_of(team, "writer").values() if path), *more],
        "admin": [path for path, _ in ADMINS_PAGES.values()],
        "newcomer": ["jobs", "/"],
    }
    found = []
    for user in paths:
        page = visit(user, color_scheme=scheme, viewport=viewport)
        for path in paths[user]:
            page.goto(path)
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], path
            violations = Axe().run(page).response["violations"]
            found += [(path, each["id"], each["nodes"][0]["html"]) for each in violations]
    assert found == []


def test_an_empty_page_says_what_to_do_next(visit):
    page = visit("newcomer")
    advice = {
        "jobs": "sparkloom train",
        "models": "sparkloom models upload",
        "functions": "sparkloom functions create",
        "endpoints": "ask the server's operator",
        "usage": "Run a job",
    }
    for path, words in advice.items():
        page.goto(path)
        assert words in page.inner_text(".empty"), path


def test_the_theme_follows_the_system_until_one_is_chosen(visit):
    page = visit("reader", "jobs", color_scheme="dark")

    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128")

    assert is_dark()
    page.get_by_role("button", name="Switch between light and dark").click()
    assert not is_dark()
    page.goto("models")
    assert not is_dark()


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("jobs?status=faild", 400, "Did you mean 'failed'?"),
        ("jobs?page=nonsense", 400, "token"),
        (f"jobs?search={'a' * 2000}", 400, "at most 1,000 characters"),
        ("usage?days=9999", 400, "from 1 to 366"),
        ("compare", 400, "Tick from 2 to 6 jobs"),
        ("models/topic", 404, "Did you mean 'topics'?"),
        (f"models/topics/{2**70}", 400, "version must be a whole number"),
        ("models/topics/1/promote?alias=a b", 400, "small letters"),
        ("models/topics/aliases/none/rollback", 404, "no alias topics@none"),
        ("nowhere", 404, "not found"),
    ],
)
def test_a_wrong_address_gets_its_reason(visit, path, status, words):
    page = visit("writer")
    assert page.goto(path).status == status
    assert words in page.inner_text("#problem")
