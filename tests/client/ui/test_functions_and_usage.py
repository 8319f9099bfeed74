from playwright.sync_api import expect

from sparkloom.display.text import amount
from tests.client.ui.browsing import fields_of, follow, press, rows_of
from tests.client.ui.team import COLUMN
from tests.routers import router
from tests.servers import until


def test_each_functions_sql_is_copied_and_runs(team, visit):
    spark, page = team.loom.spark, visit("reader", "functions")
    row = dict.fromkeys(("text", COLUMN, "the body"), "rome")
    spark.createDataFrame([row]).createOrReplaceTempView("your_table")
    answers = {}
    for name in ("route", "topic", "shout"):
        button = page.locator(f"#function-{name} button")
        button.click()
        expect(button).to_have_text("Copied")
        answers[name] = spark.sql(page.evaluate("navigator.clipboard.readText()")).first().prediction[0]
    topic = team.model.predict(["rome"])[0]["label"]
    assert answers == {"route": "places", "topic": topic, "shout": "<B>ROME</B>"}
    assert "follows router@production, now router:2" in page.inner_text("#function-route")
    page.get_by_label("Search").fill("topics")
    press(page, "Filter")
    assert page.locator("h2").all_inner_texts() == ["topic"]


def test_an_endpoint_shows_the_teams_tokens(team, visit):
    page = visit("reader", "endpoints")

    def agrees():
        page.reload()
        shown, [spent] = fields_of(page.locator("#endpoint-big")), team.loom.usage()[0]["endpoints"]
        return (shown["Your calls"], shown["Your prompt tokens"]) == (
            f"{spent['calls']:,}",
            f"{spent['prompt_tokens']:,}",
        )

    until(agrees)
    assert "127.0.0.1" not in page.inner_text("main")


def test_usage_shows_predictions_to_their_tenant_and_to_an_admin(team, visit):
    team.upload("counted", router(broken="cat")).predict(["dog", "cat", "rome", "ada " * 5000, "bob"])
    reader, admin = visit("reader", "usage"), visit("admin", "admin/usage")

    def counted(page):
        page.reload()
        return [row[1:-1] for row in rows_of(page, "Predictions") if row[0] == "counted:1"]

    until(lambda: counted(reader) == [["5", "1", "1"]])
    assert counted(admin) == [["support", "5", "1", "1"]]
    follow(reader, "7 days")
    [usage] = team.loom.usage(days=7)
    bars = reader.locator("#chart-Rows-that-failed-in-queries rect title").all_text_contents()
    assert (
        bars
        == [f"{each['day']}: {each['failed_rows']}" for each in usage["days"] if each["failed_rows"]]
        != []
    )
    assert rows_of(reader, "Totals")[0][-1] == amount(usage["stored_bytes"])
    assert "stored versions" in reader.inner_text("#storage")
    assert [row[0].split()[1] for row in rows_of(reader, "Usage by job")] == [
        j.id[:8] for j in team.loom.jobs()
    ]
    assert "counted" not in visit("newcomer", "usage").inner_text("main")
    follow(admin, "Cluster")
    expect(admin.locator("#loaded tr", has_text="counted:1")).to_contain_text("support")
