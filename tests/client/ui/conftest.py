from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import sparkloom as sl
from tests.client.ui.browsing import Ui, chromium, chromium_path, signed_in
from tests.client.ui.team import Team, settings
from tests.served import serving_model
from tests.servers import serving, serving_through_gateway, until

expect.set_options(timeout=120_000)


@pytest.fixture(scope="package")
def team(request, tmp_path_factory):
    if not chromium_path():
        pytest.skip("needs Chromium, which scripts/require_chromium.sh installs")
    folder = tmp_path_factory.mktemp("console")
    with ExitStack() as resources:
        served = resources.enter_context(serving_model())
        conf = settings(folder, served)
        through_gateway = request.config.getoption("--gateway")
        server = (
            serving_through_gateway(folder, own_conf=conf) if through_gateway else serving(folder, conf=conf)
        )
        team = Team(resources.enter_context(server))
        team.uis = {
            name: resources.enter_context(Ui(url, "--no-browser", "--quiet"))
            for name, url in team.urls.items()
        }
        team.work(resources.enter_context(sl.connect(team.urls["writer"])), served)
        yield team


@pytest.fixture(scope="module")
def browser(team):
    with chromium() as running:
        yield running


@pytest.fixture
def visit(team, browser):
    """Opens a user's page. The test fails if a script does, or if the page reaches for another server."""
    pages, faults = [], []

    def open_page(user, path=None, **options):
        ui = team.uis[user] if isinstance(user, str) else user
        pages.append(page := signed_in(browser, ui, **options))
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: ui.origin in sent.url or faults.append(sent.url))
        page.on("response", lambda answer: answer.status == 500 and faults.append(answer.url))
        if path is not None:
            page.goto(path)
        return page

    yield open_page
    for page in pages:
        page.context.close()
    assert faults == []


@pytest.fixture
def endless(team):
    """Starts jobs that run until the test ends."""
    jobs = []

    def start(name):
        jobs.append(team.train(name, max_steps=10**7, eval_steps=20))
        return jobs[-1]

    yield start
    for job in reversed(jobs):
        job.cancel()
    until(lambda: all(job.status == "cancelled" for job in jobs))
