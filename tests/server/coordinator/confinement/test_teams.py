"""People, roles and shared models, among confined tenants."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pyspark.errors import PySparkException
from pyspark.sql.connect import functions as F

import sparkloom as sl
from sparkloom.cli import main
from sparkloom.doctor import diagnose
from tests.jdbc import HAS_JDBC_DRIVER, beeline
from tests.server.tasks.text.text_models import causal, encoder
from tests.servers import contents_of, until
from tests.topics import tiny_classifier, tiny_encoder, topic_rows


def unique(stem):
    return f"{stem}_{uuid.uuid4().hex[:8]}"


def upload(loom, name, folder=None):
    return loom.upload(folder or tiny_classifier(), name=name, progress=False)


def column(loom, query):
    return [row[0] for row in loom.spark.sql(query).collect()]


@pytest.fixture
def team(building):
    """The tenant `ada`, whose writer has made a function on an alias, and its reader."""
    name, reading = unique("route"), building.url("ada", person="rita", role="reader")
    with sl.connect(building.url("ada", person="wes")) as writer, sl.connect(reading) as reader:
        upload(writer, name).set_alias("live")
        writer.create_function(name, f"{name}@live", details=True)
        yield SimpleNamespace(name=name, writer=writer, reader=reader, readers_url=reading)
        writer.drop_function(name)


def test_a_reader_uses_the_teams_models_and_changes_nothing(building, team, tmp_path):
    reader, name = team.reader, team.name
    model = reader.model(f"{name}@live")
    model.register("own")
    [expected] = model.predict(["cat"])
    assert (
        column(reader, f"SELECT {name}('cat').label")
        == column(reader, "SELECT own('cat').label")
        == [expected["label"]]
    )
    assert "accuracy" in model.evaluate([{"text": "cat", "label": expected["label"]}])
    assert (model.download(tmp_path / "model", progress=False) / "config.json").exists()
    assert reader.pretrained(tiny_encoder().as_uri(), task=sl.Embedding()).task == "embedding"
    for change in (
        model.delete,
        lambda: model.share("bob"),
        lambda: reader.drop_function(name),
        lambda: upload(reader, name),
        lambda: reader.train(model, topic_rows(6)),
    ):
        with pytest.raises(sl.NotAllowedError, match="reader of 'ada', and a reader changes nothing"):
            change()
    assert building.audited(msg="drop_function", person="rita", role="reader", outcome="NotAllowedError")


def test_a_reader_of_a_trusted_team_brings_no_code(building):
    with sl.connect(building.url("trusted", role="reader")) as reader:
        assert reader._link.query(server={}).server.confined
        for options in ({"task": sl.CustomTask(model_fn="torch.nn:Identity")}, {"trust_remote_code": True}):
            with pytest.raises(sl.NotAllowedError, match="brings no code"):
                reader.pretrained(tiny_encoder().as_uri(), **options)
        with pytest.raises(sl.NotAllowedError):
            reader.pretrained(building.server.store.as_uri())
    assert not building["trusted"]._link.query(server={}).server.confined


def test_doctor_says_who_calls(team):
    checks = {each.name: each for each in diagnose(team.readers_url)}
    assert checks["identity"].detail.startswith("'rita', a reader of 'ada', authenticated, confined")
    assert checks["executors"].ok


@pytest.mark.skipif(not HAS_JDBC_DRIVER, reason="Spark 4.1 brought the driver")
def test_a_reader_finds_and_calls_a_teammates_function_over_jdbc(team):
    name = team.name
    jdbc = beeline(
        team.readers_url, "SHOW USER FUNCTIONS", f"DESCRIBE FUNCTION {name}", f"SELECT {name}('cat').model"
    )
    # A line may start with beeline's prompt.
    lines = {line.rpartition("> ")[2] for line in jdbc.stdout.splitlines()}
    assert {name, f"Usage: {name}(text)", f"{name}:1"} <= lines, jdbc.stdout + jdbc.stderr


def test_jobs_histories_and_the_audit_log_name_the_person(building, team, capsys):
    job = team.writer.train(team.writer.model(team.name), topic_rows(6), max_steps=1, workers=1)
    job.cancel()
    assert (team.reader.job(job.id).owner, team.reader.job(job.id).person) == ("ada", "wes")
    [alias] = (each for each in team.reader.aliases() if each["name"] == f"{team.name}@live")
    assert [each["person"] for each in alias["history"]] == ["wes"]
    assert building.audited(msg="train", tenant="ada", person="wes", role="writer", job=job.id)
    assert main(["jobs", "--remote", team.readers_url]) == 0
    assert any(job.id in line and "wes" in line.split() for line in capsys.readouterr().out.splitlines())


def test_sql_alone_shows_and_describes_the_teams_functions(building, team):
    reader, name = team.reader, team.name
    assert column(reader, f"show functions like '{name[:-1]}*'") == [name]
    assert name in column(reader, "SHOW USER FUNCTIONS") and name not in column(
        reader, "SHOW SYSTEM FUNCTIONS"
    )
    assert {name, "abs"} <= set(column(reader, "SHOW ALL FUNCTIONS"))
    assert name not in column(building["bob"], "SHOW USER FUNCTIONS")
    returns = reader.spark.sql(f"SELECT {name}('cat')").schema[0].dataType.simpleString()
    assert column(reader, f"/* a tool's note */ desc function `{name.upper()}`;") == [
        f"Function: {name}",
        f"Model: {name}@live (version 1)",
        f"Usage: {name}(text)",
        f"Returns: {returns}",
    ]
    assert "Function: abs" in column(reader, f"DESCRIBE FUNCTION abs -- not {name}")

    template = "It's \\') UNION SELECT ('${{spark.app.name}} é -- {subject}\n{body}"
    team.writer.create_function(
        name, upload(team.writer, unique("asked"), causal()), template=template, replace=True
    )
    fields = dict(line.split(": ", 1) for line in column(reader, f"DESCRIBE FUNCTION EXTENDED {name}"))
    assert (fields["Usage"], fields["Task"]) == (f"{name}(subject, body)", "causal-lm")
    assert json.loads(fields["Options"])["template"] == template


def test_a_function_follows_another_tenants_alias_and_never_binds_its_owner(building):
    ada, bob, name = building["ada"], building["bob"], unique("lent")
    one, two, vectors = upload(ada, name), upload(ada, name), upload(ada, name, encoder())
    one.set_alias("live")
    with pytest.raises(sl.NotFoundError):
        bob.create_function(name, f"ada/{name}@live")
    one.share("bob")
    two.share("bob")
    bob.create_function(name, f"ada/{name}@live", details=True, all_scores=True)
    query, withdrawn = f"SELECT {name}('cat').model", f"'ada' does not share ada/{name}@live with you"
    assert column(bob, query) == [f"{name}:1"]
    two.set_alias("live")
    assert column(bob, query) == [f"{name}:2"]
    [listed] = (each for each in bob.functions() if each["name"] == name)
    assert (listed["model"], listed["version"]) == (f"ada/{name}@live", 2)

    vectors.set_alias("live", force=True)
    with pytest.raises(PySparkException, match=withdrawn):
        column(bob, query)
    [listed] = (each for each in bob.functions() if each["name"] == name)
    assert listed["version"] is None and withdrawn in listed["problem"]
    assert column(bob, f"DESCRIBE FUNCTION {name}")[1:] == [
        f"Model: ada/{name}@live",
        f"Problem: {listed['problem']}",
    ]
    vectors.share("bob")
    with pytest.raises(PySparkException, match="no use for all_scores"):
        column(bob, query)
    ada.rollback(f"{name}@live", force=True)
    assert column(bob, query) == [f"{name}:2"]

    ada.drop_alias(f"{name}@live")
    with pytest.raises(PySparkException, match=withdrawn):
        column(bob, query)
    bob.create_function(name, f"ada/{name}:2", details=True, replace=True)
    two.delete()
    with pytest.raises(PySparkException, match=f"does not share ada/{name}:2 with you, or has removed it"):
        column(bob, query)
    bob.drop_function(name)


@pytest.mark.parametrize("ending", ["unshare", "delete"])
def test_a_withdrawn_share_stops_what_was_built_on_it(building, ending):
    bob, name = building["bob"], unique("withdrawn")
    model = upload(building["ada"], name)
    model.share("bob")
    borrowed = bob.model(f"ada/{name}")
    frame = borrowed.transform(bob.spark.sql("SELECT 'cat' AS text"))
    frame.createTempView(f"{name}_view")
    borrowed.register(f"{name}_registered")
    bob.create_function(f"{name}_lasting", borrowed)
    routes = [
        frame.collect,
        bob.spark.table(f"{name}_view").collect,
        bob.spark.sql(f"SELECT {name}_registered('cat')").collect,
        bob.spark.sql(f"SELECT {name}_lasting('cat')").collect,
        lambda: borrowed.predict(["cat"]),
    ]
    assert all(len(run()) == 1 for run in routes)
    model.unshare("bob") if ending == "unshare" else model.delete()
    for run in routes:
        with pytest.raises((PySparkException, sl.NotFoundError), match=r"'ada' does not share .* with you"):
            run()
    if ending == "unshare":
        model.share("*")
        assert all(len(run()) == 1 for run in routes)
    bob.drop_function(f"{name}_lasting")


def test_a_withdrawn_share_stops_a_stream_at_its_next_batch(building):
    bob, name = building["bob"], unique("streamed")
    (model := upload(building["ada"], name)).share("bob")
    (source := building.roots["bob"] / name).mkdir()
    rows = bob.spark.readStream.schema("text string").json(str(source))
    stream = (
        bob.model(f"ada/{name}")
        .transform(rows)
        .writeStream.options(checkpointLocation=f"{source}-progress", path=f"{source}-out")
        .format("parquet")
        .start()
    )

    def arrive(file):
        (source / ".draft").write_text('{"text": "cat"}')
        (source / ".draft").rename(source / file)

    try:
        arrive("first.json")
        stream.processAllAvailable()
        model.unshare("bob")
        arrive("second.json")
        with pytest.raises(PySparkException, match=f"'ada' does not share {name}:1 with you"):
            stream.awaitTermination(120)
    finally:
        stream.stop()
    assert bob.spark.read.parquet(f"{source}-out").count() == 1


def test_a_withdrawn_share_stops_a_task_that_is_running(building):
    bob, name = building["bob"], unique("running")
    (model := upload(building["ada"], name)).share("bob")
    # Minutes of work. It has an end, since Spark may send a worker all its rows before it reads an error.
    rows = bob.spark.range(5_000_000, numPartitions=1)
    labels = rows.select(bob.model(f"ada/{name}")(F.col("id").cast("string")).label)
    output = building.roots["bob"] / name
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(labels.write.json, str(output))
        try:
            until(lambda: writing.done() or any(contents_of(output).values()))
            assert not writing.done(), writing.exception()
            model.unshare("bob")
            with pytest.raises(PySparkException, match=f"'ada' does not share {name}:1 with you"):
                writing.result(120)
        finally:
            bob.spark.interruptAll()


def test_a_scoring_job_goes_on_only_while_its_model_is_shared(building):
    bob, name = building["bob"], unique("scored")
    (model := upload(building["ada"], name)).share("bob")
    # Its one row fails, so that it can be resumed any number of times.
    rows = bob.spark.sql("SELECT 1 AS id, CAST(NULL AS STRING) AS text")
    job = bob.score(f"ada/{name}", rows, to=building.roots["bob"] / name, key="id")
    with pytest.raises(sl.DataError, match="None of the 1 row"):
        job.wait(timeout=300, progress=False)
    model.unshare("bob")
    with pytest.raises(sl.NotFoundError, match=f"'ada' does not share {name}:1 with you"):
        job.resume().wait(timeout=300, progress=False)
