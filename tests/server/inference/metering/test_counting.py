"""Each way to predict has models of its own, and says what it has sent them: rows, failed and cut."""

import json
import re
import socket
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import yaml
from pyspark.sql import functions as F

import sparkloom as sl
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.store.store import Store
from tests.deploy.image import ROOT
from tests.served import refusal
from tests.server.coordinator.cascade.sorting import Sorter, asking, inputs, tickets
from tests.server.coordinator.scoring.outputs import ended
from tests.server.inference.metering.scraping import counters, matching, predictions, scrape
from tests.server.tasks.custom.test_own_modules import ROWS as POINTS
from tests.server.tasks.text.sentence_models import embedder, scorer
from tests.server.tasks.text.text_models import causal
from tests.servers import until
from tests.topics import tiny_classifier, tiny_encoder

pytestmark = pytest.mark.filterwarnings(
    "ignore::sparkloom.EvaluationWarning", "ignore::sparkloom.ScoringWarning"
)

LONG = "the cat sat " * 400
# Copies count, and a null does not.
TEXTS = ["cat", "cat", "the dog", "ada", "rome", LONG, f"dog {LONG}", None]
SENT = (7, 0, 2)
LABELLED = [{"id": number, "text": text, "label": "animals"} for number, text in enumerate(TEXTS)]


class Ways:
    def __init__(self, loom, served, folder):
        self.loom, self.served, self.folder = loom, served, folder
        self.frame = loom.spark.createDataFrame(LABELLED)
        self.in_queries, self.in_jobs = {}, {}

    def model(self, name, sent=SENT, folder=None, *, by_job=False, **options):
        (self.in_jobs if by_job else self.in_queries)[f"counted-{name}:1"] = sent
        return self.loom.upload(
            folder or tiny_classifier(), name=f"counted-{name}", progress=False, **options
        )

    def endpoint(self, name):
        return self.loom.endpoint(f"counted-{name}", url=self.served.url, model="llama")

    def by_calls(self):
        self.model("predict").predict(TEXTS)
        self.model("forward", (2, 0, 0)).forward(input_ids=[[2, 5, 3], [2, 6, 3]])
        writer = self.model("generate", (3, 0, 0), causal("llama"))
        writer.generate(["a cat", "a dog", "one"], max_new_tokens=2, do_sample=True)

    def as_a_column(self):
        self.frame.select(self.model("column")("text")).collect()
        filtered = self.frame.withColumn("said", self.model("filter")("text")).where("said.score > 0")
        assert len(filtered.collect()) == 7

    def in_sql(self):
        self.model("registered").register("counted_registered")
        self.loom.create_function("counted_lasting", self.model("lasting"))
        self.frame.select(F.expr("counted_registered(text)"), F.expr("counted_lasting(text)")).collect()
        self.loom.drop_function("counted_lasting")

    def in_a_stream(self):
        self.frame.write.parquet(place := str(self.folder / "stream"))
        stream = self.loom.spark.readStream.schema(self.frame.schema).parquet(place)
        writer = stream.select(self.model("stream")("text")).writeStream.format("noop")
        assert writer.trigger(availableNow=True).start().awaitTermination(120)

    def to_evaluate(self):
        self.model("evaluate").evaluate(LABELLED)
        self.loom.compare([self.model("first"), self.model("second")], LABELLED)
        self.model("mistakes").mistakes(LABELLED)

    def to_search(self):
        folder, documents = embedder(self.folder), [{"text": text} for text in ("a cat", "dog", "ada", "bob")]
        reranker = self.model("rerank", (3, 0, 0), scorer(), task=sl.Reranking())
        model = self.model("nearest", (5, 0, 0), folder)
        model.nearest([{"text": "cat"}], documents, "text", rerank=reranker, candidates=3, k=1).collect()
        self.model("duplicates", (4, 0, 0), folder).duplicates(documents, "text", threshold=0.9).collect()
        self.model("chunk", (0, 0, 0), folder).chunk(documents, "text").collect()

    def with_users_code(self):
        def linear():
            from torch import nn

            return nn.Linear(3, 1)

        task = sl.CustomTask(model_fn=linear, loss="mse", output_schema="float")
        job = self.loom.train(None, POINTS, task=task, name="counted-code", max_steps=1, workers=1)
        job.wait(timeout=300, progress=False).predict([[1.0, 2.0, 3.0], [3.0, 2.0, 1.0]])
        self.in_queries["counted-code:1"] = (2, 0, 0)

    def at_an_endpoint(self):
        self.served.reset(answer=lambda call: refusal(400, "Filtered.") if "bad" in call.text else None)
        prompts = [*(f"good {number}" for number in range(20)), "bad 1", "bad 2", "bad 3"]
        self.endpoint("query").generate([*prompts, None])
        asked = {call.text: call.status for call in self.served.calls if call.text in prompts}
        self.in_queries["endpoint:counted-query"] = (len(asked), list(asked.values()).count(400), 0)
        assert self.in_queries["endpoint:counted-query"] == (23, 3, 0)
        rows = [{"id": number, "prompt": text} for number, text in enumerate(prompts)]
        ended(self.loom.score(self.endpoint("job"), rows, to=self.folder / "asked", key="id"))
        self.in_jobs["endpoint:counted-job"] = (23, 3, 0)
        answered = [{"prompt": text, "completion": "yes"} for text in prompts]
        self.endpoint("evaluate").evaluate(answered, generate=True)
        self.in_queries["endpoint:counted-evaluate"] = (23, 3, 0)

    def with_a_filter_at_an_endpoint(self):
        self.served.reset()
        said = self.endpoint("filter").generate(F.col("text"))
        passed = self.frame.coalesce(1).withColumn("said", said).where("said.text != 'ADA'")
        assert len(passed.collect()) == 6
        self.in_queries["endpoint:counted-filter"] = (7, 0, 0)
        # Two questions about one row are two rows, and equal rows of two tasks are one each.
        asked = partial(self.endpoint("twice").generate, F.col("text"))
        frame = self.loom.spark.range(6, numPartitions=2).selectExpr("concat('cat ', id % 3) AS text")
        both = frame.withColumn("a", asked()).where("a.text != ''").withColumn("b", asked(max_new_tokens=9))
        assert len(both.where("b.text != ''").collect()) == 6
        self.in_queries["endpoint:counted-twice"] = (12, 0, 0)

    def in_a_job(self):
        ended(self.loom.score(self.model("job", by_job=True), LABELLED, to=self.folder / "scored", key="id"))

    def in_a_cascade(self):
        large = Sorter(self.served, rows := tickets(900))
        # Weights of its own, since equal ones are stored once, under the name that they first had.
        student = tiny_encoder(initializer_range=0.051).as_uri()
        options = asking(student=student, to=self.folder / "cascade", key="id")
        ended(self.loom.score(self.endpoint("large"), inputs(rows), **options))
        self.in_jobs |= {"endpoint:counted-large": (large.asked.total(), 0, 0), student: (900, 0, 0)}


@pytest.fixture(scope="module")
def ways(loom, server, model_server, tmp_path_factory):
    ways = Ways(loom, model_server, tmp_path_factory.mktemp("counted"))
    for name, way in vars(Ways).items():
        if name not in ("model", "endpoint") and not name.startswith("_"):
            way(ways)
    # Counts arrive in order. So once a later one shows, a row that was counted twice shows too.
    last = ways.model("last", (2, 0, 0))
    for count in (1, 2):
        last.predict(["cat"])
        until(lambda rows=count: counters(scrape(server.metrics_port), model="counted-last:1")[0] == rows)
    return ways


def test_prometheus_gets_every_way_to_predict(ways, server):
    samples = scrape(server.metrics_port)
    for source, sent in (("query", ways.in_queries), ("job", ways.in_jobs)):
        assert {model: counters(samples, model=model, source=source) for model in sent} == sent
        assert {model: counters(samples, model=model) for model in sent} == sent
    [seconds] = matching(samples, "sparkloom_prediction_seconds_total", model="counted-predict:1")
    assert seconds.value > 0


def test_usage_has_those_of_queries_and_not_those_of_jobs(ways, loom):
    found = predictions(loom.usage()[0])
    assert {model: found.get(model, (0, 0, 0)) for model in ways.in_queries} == ways.in_queries
    assert found.keys().isdisjoint(ways.in_jobs)


def test_the_days_add_up_to_the_totals_and_outlive_a_job(ways, loom):
    job = next(job for job in loom.jobs() if job.info()["name"] == "counted-code")
    [before], _, [usage] = loom.usage(days=3), job.delete(), loom.usage(days=3)
    assert usage["slot_seconds"] == pytest.approx(before["slot_seconds"])
    days, today = usage["days"], datetime.now(UTC).date()
    assert [each["day"] for each in days] == [str(today - timedelta(ago)) for ago in (2, 1, 0)]
    assert not any(amount for name, amount in days[0].items() if name != "day")
    totals = {
        "slot_seconds": usage["slot_seconds"],
        "predicted_rows": sum(each["rows"] for each in usage["predictions"]),
        "failed_rows": sum(each["failed_rows"] for each in usage["predictions"]),
        "truncated_rows": sum(each["truncated_rows"] for each in usage["predictions"]),
        "prediction_seconds": sum(each["seconds"] for each in usage["predictions"]),
        "prompt_tokens": sum(each["prompt_tokens"] for each in usage["endpoints"]),
        "completion_tokens": sum(each["completion_tokens"] for each in usage["endpoints"]),
    }
    assert all(totals.values())
    assert {name: sum(each[name] for each in days) for name in totals} == pytest.approx(totals)


def test_jobs_come_page_by_page(ways, loom, monkeypatch):
    whole = [job["id"] for job in loom.usage()[0]["jobs"]]
    assert whole == [job.id for job in loom.jobs()] and len(whole) > 2 and "days" not in loom.usage()[0]
    monkeypatch.setattr("sparkloom.usage.MAX_PAGE", max(2, len(whole) // 3))
    [usage] = loom.usage()
    assert [job["id"] for job in usage["jobs"]] == whole
    totals = loom._link.query(usage={"page": {"size": 0}}).usage
    assert ([each.job for each in totals.usage], totals.page.total) == ([""], len(whole))


@pytest.mark.parametrize("days", [0, -1, 367, "week", True])
def test_bad_days_are_refused(loom, days):
    with pytest.raises(sl.PlanError, match="days must be"):
        loom.usage(days=days)


def test_the_alert_rules_name_only_what_the_server_has(ways, server):
    samples, [group] = (
        scrape(server.metrics_port),
        yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"],
    )
    statuses = {"submitting", "queued", "running", "succeeded", "failed", "cancelled"}
    named = set()
    for rule in group["rules"]:
        text = f"{rule['expr']} {rule.get('annotations')}"
        # A recording rule is named after its counter.
        names = {f"sparkloom_{each}_total" for each in re.findall(r"sparkloom:(\w+):", text)}
        names |= set(re.findall(r"sparkloom_\w+", text))
        labels = {*re.findall(r"\$labels\.(\w+)", text), *re.findall(r"without \((\w+)\)", text)}
        # That one only tells whether the server was there.
        for name in names - {"sparkloom_slots"}:
            own = re.findall(rf'{name}{{(\w+)[=!~]+"(.*?)"', text)
            assert any(labels | dict(own).keys() <= each.labels.keys() for each in matching(samples, name)), (
                name
            )
            assert all(statuses >= set(values.split("|")) for _, values in own)
        named |= names
    assert len(named) == 9 and matching(samples, "sparkloom_slots")
    [loaded, *_] = matching(samples, "sparkloom_loaded_models", model="counted-last:1")
    assert loaded.labels["host"] == socket.gethostname()


def test_a_job_that_was_stored_without_days_counts_on_the_day_of_its_end(topics_job, server, tmp_path):
    [file] = server.store.glob(f"owners/*/jobs/{topics_job.id}.json")
    record = json.loads(file.read_text())
    assert sum(record.pop("slot_days").values()) == pytest.approx(record["slot_seconds"])
    record["finished_at"] = datetime(2026, 12, 31, 23, 59, tzinfo=UTC).timestamp()
    (store := Store(str(tmp_path))).write_json(f"owner/jobs/{file.name}", record)
    namespace = Namespace(store, "owner")
    assert Job(namespace, namespace.jobs.get(topics_job.id)).slot_days == {
        "2026-12-31": record["slot_seconds"]
    }
