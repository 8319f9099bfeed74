from playwright.sync_api import expect

from tests.client.ui.browsing import Ui, press
from tests.routers import router


def test_a_revoked_token_and_a_stopped_console_are_said(team, visit):
    url = team.url_of("support", "dee")
    with Ui(url, "--no-browser") as ui:
        page = visit(ui, "jobs")
        team.tokens.revoke(url.partition("token=")[2])
        expect(page.locator("#outage")).to_contain_text("This page is out of date")
        assert "token" in page.inner_text("#outage")
    expect(page.locator("#outage")).to_contain_text("The console has stopped")


def test_a_lost_server_is_said_and_survived(team, visit):
    for _ in range(2):
        team.upload("outlasting", router()).set_alias("production")
    watching, trying = visit("reader", "jobs"), visit("writer", "models/outlasting/1")
    confirming = visit("writer", "models/outlasting/aliases/production/rollback")
    trying.locator("textarea").fill("the cat")
    team.server.stop()
    try:
        trying.get_by_role("button", name="Run").click()
        opening = visit("writer")
        assert opening.goto("models").status == 503
        assert opening.inner_text("h1") == "The server does not answer"
        expect(watching.locator("#outage")).to_contain_text("The server does not answer")
        assert "diverges" in watching.inner_text("main")
        expect(trying.locator("#answer")).to_contain_text("No server answers")
        press(confirming, "Roll back to version 1")
        assert "Reload to send it again" in confirming.inner_text("main")
    finally:
        team.server.start()
    expect(watching.locator("#outage")).to_be_empty()
    expect(opening.locator("h1")).to_have_text("Models")
    trying.get_by_role("button", name="Run").click()
    expect(trying.locator(".scores li").first).to_contain_text("animals")
    confirming.reload()
    assert team.loom.model("outlasting@production").version == 1
