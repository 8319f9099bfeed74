import pytest
from playwright.sync_api import expect
from sklearn.metrics import confusion_matrix

import sparkloom as sl
from tests.client.ui.browsing import follow, press, rows_of
from tests.client.ui.team import COLUMN, MARKUP, marked_rows
from tests.routers import router, tickets, weak_router
from tests.server.tasks.text.text_models import tagger
from tests.topics import topic_rows


def history(team, alias):
    [found] = [each["history"] for each in team.loom.aliases() if each["name"] == alias]
    return [(each["action"], each["version"], each["person"], each["note"]) for each in found]


@pytest.fixture
def versions(team, request):
    """Three of a new name: a weak one, which is in production, and two good ones."""
    name = request.node.name[:60].replace("[", "-").rstrip("]")
    models = [team.upload(name, folder) for folder in (weak_router(), router(), router())]
    models[0].set_alias("production")
    return name, models


def test_the_list_leads_to_a_versions_metrics_and_lineage(team, visit):
    page = visit("reader", "models")
    page.get_by_label("Search").fill("ROUTER")
    press(page, "Filter")
    assert [row[:3] for row in rows_of(page, "Models")] == [
        ["router text-classification", "@production → 2", "version 2"]
    ]
    page.goto("models/topics")
    accuracies = [f"{team.loom.model(f'topics:{n}').metrics['accuracy']:.4g}" for n in (2, 1)]
    assert [row[:2] for row in rows_of(page, "Versions")] == [
        ["topics:2", accuracies[0]],
        ["topics:1", accuracies[1]],
    ]
    follow(page, "topics:2")
    steps = [text.split("\n")[0] for text in page.locator(".lineage li").all_inner_texts()]
    assert steps == [team.model.base_model, "topics:1", "topics:2"]
    follow(page, "topics:1")
    assert "topics:2\ntrained from this version" in page.inner_text(".lineage")
    follow(page, team.first.id[:8])
    assert team.first.id in page.url


def test_a_lineage_that_is_cut_short_does_not_claim_its_start(team, visit, versions):
    name, (first, *_) = versions
    job = team.loom.train(
        first, topic_rows(30), task=sl.TextClassification(), name=name, max_steps=1, workers=1
    )
    child = job.wait(timeout=300, progress=False)
    job.delete()
    child.set_alias("production", force=True)
    first.delete()
    page = visit("reader", f"models/{name}/{child.version}")
    assert page.locator(".lineage li").first.inner_text().startswith(f"{name}:1\na version that was deleted")


def test_the_confusion_matrix_is_scikit_learns(team, visit):
    rows = marked_rows(60, seed=5)
    predicted = [each["label"] for each in team.model.predict([row[COLUMN] for row in rows])]
    expected = confusion_matrix([row["label"] for row in rows], predicted, labels=team.model.labels)
    page = visit("reader", "models/topics/1")
    assert [list(map(int, row[1:])) for row in rows_of(page, "Confusion matrix")] == expected.tolist()
    assert [row[0] for row in rows_of(page, "By class")] == team.model.labels


def test_a_comparison_and_its_promotion_show_their_figures(team, visit):
    [comparison] = team.loom.model("router:2").results()
    [figure] = [f for f in comparison.figures if f["metric"] == "accuracy" and f["model"] == "router:2"]
    difference, interval = f"+{figure['difference']:.4g}", f"+{figure['low']:.4g} to +{figure['high']:.4g}"
    page = visit("reader", "models/router/2")
    assert ["", "router:2", "1", difference, interval, "better"] in rows_of(page, "Metric")
    assert {row[0] for row in rows_of(page, "Slice")} == {"", "north", "<b>south</b>", "(null)"}
    follow(page, "router")
    promoted, first = rows_of(page, "History of production")
    assert promoted[:2] == [
        "Set to version 2",
        f"accuracy 1 on 150 rows, {difference} over version 1 ({interval})",
    ]
    assert first[:2] == ["Set to version 1", MARKUP]


def test_an_earlier_result_can_be_chosen(team, visit, versions):
    name, (weak, *_) = versions
    accuracies = [weak.evaluate(tickets(count))["accuracy"] for count in (7, 20)]
    page = visit("reader", f"models/{name}/1")
    assert f"accuracy {accuracies[1]:.4g}" in page.inner_text(".result")
    with page.expect_navigation():
        page.get_by_role("link", name="Evaluation").last.click()
    assert accuracies[0] != accuracies[1] and f"accuracy {accuracies[0]:.4g}" in page.inner_text(".result")


def test_a_writer_promotes_and_rolls_back_after_confirming(team, visit, versions):
    name, _ = versions
    alias = f"{name}@production"
    team.loom.create_function("follower", alias)
    page = visit("writer", f"models/{name}")
    follow(page, "Promote version 3")
    assert "moves from version 1 to version 3" in page.inner_text(".change")
    assert "follow the alias, from their next query on: follower." in page.inner_text("main")
    assert team.loom.model(alias).version == 1
    page.get_by_label("Why").fill(MARKUP)
    press(page, "Promote to production")
    assert page.inner_text("[role=status]") == f"{alias} now stands for version 3."
    follow(page, "Roll back…")
    press(page, "Roll back to version 1")
    assert history(team, alias)[1:] == [("set", 3, "ada", MARKUP), ("rollback", 1, "ada", None)]
    assert page.get_by_role("link", name="Roll back…").count() == 0
    team.loom.drop_function("follower")

    page.goto(f"models/{name}/2")
    follow(page, "Promote…")
    page.get_by_text("Choose another alias").click()
    page.get_by_label("Alias", exact=True).fill("Staging")
    press(page, "Choose")
    press(page, "Promote to staging")
    assert (team.loom.model(f"{name}@staging").version, team.loom.model(alias).version) == (2, 1)


def test_a_confirmation_that_is_out_of_date_or_sent_twice_changes_nothing(team, visit, versions):
    name, models = versions
    alias = f"{name}@production"
    promoting = visit("writer", f"models/{name}/3/promote")
    models[1].set_alias("production")
    press(promoting, "Promote to production")
    assert "has changed since that page was shown" in promoting.inner_text("#problem")
    assert team.loom.model(alias).version == 2 and "from version 2 to" in promoting.inner_text(".change")
    press(promoting, "Promote to production")

    page = visit("writer", f"models/{name}/aliases/production/rollback")
    send = "form => fetch(location.href, {method: 'POST', body: new FormData(form)}).then(r => r.status)"
    statuses = page.locator("main form").evaluate(f"form => Promise.all([0, 0, 0].map(() => ({send})(form)))")
    assert 200 in statuses and page.locator("main form").evaluate(send) == 400
    assert [version for _, version, *_ in history(team, alias)] == [1, 2, 3, 2]


def test_a_rollback_to_a_deleted_version_is_refused_before_it_is_offered(visit, versions):
    name, models = versions
    models[1].set_alias("production")
    models[0].delete()
    page = visit("writer", f"models/{name}")
    follow(page, "Roll back…")
    assert "cannot go back to version 1, which has been deleted" in page.inner_text("#problem")


def test_a_promotion_on_a_table_needs_a_better_model(team, visit, versions):
    name, _ = versions
    spark = team.loom.spark
    spark.sql(f"CREATE DATABASE support LOCATION '{team.folder}/tables'")
    spark.createDataFrame(tickets(150)).write.saveAsTable("support.held_out")
    page = visit("writer")

    def promote(version, table):
        page.goto(f"models/{name}/{version}/promote")
        page.get_by_label("Only if it is better").fill(table)
        press(page, "Promote to production")
        return team.loom.model(f"{name}@production").version

    assert promote(2, "support.held_in") == 1 and "held_in" in page.inner_text("#problem")
    assert promote(2, "support.held_out; DROP TABLE support.held_out") == 1
    assert promote(2, "support.held_out") == 2
    assert "on 150 rows" in page.inner_text("#alias-production")
    assert promote(3, "support.held_out") == 2 and "stays at version 2" in page.inner_text("#problem")
    assert rows_of(page, "Metric")[1][-1] == "unclear"


def test_a_move_that_breaks_callers_needs_a_tick(team, visit, versions):
    name, _ = versions
    team.upload(name, tagger())
    page = visit("writer", f"models/{name}/4/promote")
    page.get_by_label("Why").fill("on purpose")
    press(page, "Promote to production")
    assert "would break its users" in page.inner_text("#problem")
    assert team.loom.model(f"{name}@production").version == 1
    page.get_by_label("Move it although").check()
    press(page, "Promote to production")
    assert history(team, f"{name}@production")[-1] == ("set", 4, "ada", "on purpose")


def test_a_reader_moves_nothing_and_an_admin_only_rolls_back(team, visit, versions):
    name, models = versions
    alias = f"{name}@production"
    models[1].set_alias("production")
    reader, admin = visit("reader", f"models/{name}"), visit("admin", f"models/{name}?owner=support")
    assert reader.get_by_text("Promote…").count() == reader.get_by_text("Roll back…").count() == 0
    assert admin.get_by_text("Promote…").count() == 0
    for page, path, button, words in (
        (reader, "3/promote", "Promote to production", "You are a reader"),
        (reader, "aliases/production/rollback", "Roll back to version 1", "You are a reader"),
        (admin, "3/promote?owner=support", "Promote to production", "you may only read it"),
    ):
        page.goto(f"models/{name}/{path}")
        press(page, button)
        assert words in page.inner_text("#problem") and team.loom.model(alias).version == 2
    follow(admin, "Go back")
    follow(admin, f"support/{name}")
    follow(admin, "Roll back…")
    press(admin, "Roll back to version 1")
    assert history(team, alias)[-1] == ("rollback", 1, "cy", None)
    expect(admin.locator("#alias-production tbody tr").first).to_contain_text("cy of platform")


def test_another_tenant_sees_only_what_is_shared(visit):
    page = visit("newcomer", "models")
    follow(page, "Yours and shared")
    assert [row[0] for row in rows_of(page, "Models")] == ["support/topics text-classification"]
    follow(page, "support/topics")
    assert [row[0] for row in rows_of(page, "Versions")] == ["support/topics:1"]
    follow(page, "support/topics:1")
    assert "topics:2" not in page.inner_text("main") and "are not shared" in page.inner_text("#results")
    assert page.goto("models/topics/2?owner=support").status == 404
    assert page.goto("models/router?owner=support").status == 404


def test_a_long_list_comes_in_pages(team, visit):
    for _ in range(53):
        team.upload("many", router())
    page = visit("reader", "models/many")
    assert "1 to 50 of 53" in page.inner_text(".pager")
    follow(page, "Older →")
    assert [row[0] for row in rows_of(page, "Versions")] == ["many:3", "many:2", "many:1"]
    follow(page, "← Newer")
    assert [row[0] for row in rows_of(page, "Versions")] == [f"many:{n}" for n in range(53, 3, -1)]
