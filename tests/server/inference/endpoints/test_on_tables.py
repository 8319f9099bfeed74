"""An endpoint is a model like any other, and no row is paid for twice."""

import json
import threading
import time
from collections import Counter
from functools import partial

import pytest
from pyspark.errors import PySparkException
from pyspark.sql import functions as F

import sparkloom as sl
from tests.served import Reply, refusal, saying, usual
from tests.server.inference.endpoints.test_requests import picture, sent_pictures
from tests.servers import until
from tests.topics import tiny_encoder, topic_rows


@pytest.fixture
def big(loom, served):
    return loom.endpoint("big")


def table(loom, count, partitions=2):
    return loom.spark.range(0, count, 1, partitions).selectExpr("id", "concat('row ', id) AS prompt")


def once_each(served, count):
    return Counter(served.texts) == Counter(f"row {number}" for number in range(count))


def is_whole(scored, count):
    found = sorted((row.id, row.prediction.text) for row in scored.collect())
    return found == [(number, f"ROW {number}") for number in range(count)]


def spent(usage):
    [found] = [each for each in usage["endpoints"] if each["name"] == "big"] or [Counter()]
    return Counter({name: found[name] for name in ("calls", "prompt_tokens", "completion_tokens")})


def test_endpoints_are_listed_and_answer_lists(loom, big):
    listed = {"name": "big", "model": "llama", "kind": "chat", "max_concurrent": 8, "requests_per_minute": 0}
    assert loom.endpoints()[0] == listed and [each["name"] for each in loom.endpoints()] == ["big", "vectors"]
    assert [each and each["text"] for each in big.generate(["a", None, "b"])] == ["A", None, "B"]
    assert big.generate([[{"role": "user", "content": "hi"}]], details=True)[0]["model"] == "endpoint:big"
    assert big.generate([{"x": '{"n": 3}'}], template="{x}", schema="n int")[0]["value"] == {"n": 3}
    assert loom.model("endpoint:vectors").predict(["abb"]) == [[1, 2, 0]]


QUERIES = {
    "filter": lambda rows, big: big.transform(rows).where("prediction.text LIKE 'ROW%'").select("prediction"),
    "fields": lambda rows, big: rows.select((it := big("prompt")).text, it.finish_reason, F.length(it.text)),
    "both": lambda rows, big: rows.where(big("prompt").text != "").select(big("prompt").finish_reason),
    "sort": lambda rows, big: big.transform(rows).orderBy("prediction.text"),
    "sampled": lambda rows, big: (
        big.transform(rows, do_sample=True).where("prediction.text != ''").select("prediction.*")
    ),
}


@pytest.mark.parametrize("query", QUERIES)
def test_a_row_is_sent_once(loom, big, served, query):
    served.seconds = 0.02
    assert len(QUERIES[query](table(loom, 80), big).collect()) == 80
    assert once_each(served, 80) and served.most_in_flight <= 8


def test_only_the_rows_that_are_needed_are_sent_and_equal_ones_once(loom, big, served, tmp_path):
    rows = loom.spark.range(0, 25_000, 1, 1).selectExpr("id", "concat('row ', id % 7) AS prompt")
    assert big.transform(rows).select(F.count("prediction.text")).head()[0] == 25_000 and once_each(served, 7)
    served.calls.clear()
    job = loom.score(big, rows.limit(300), to=tmp_path / "out", key="id")
    assert job.wait(timeout=120, progress=False).count() == 300 and once_each(served, 7)
    for some in (lambda frame: frame.where("id < 5"), lambda frame: frame.limit(5)):
        served.calls.clear()
        assert len(some(big.transform(table(loom, 5000, 1))).collect()) == 5 and once_each(served, 5)


@pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")
def test_an_incremental_job_pays_only_for_new_rows_and_for_those_that_failed(loom, big, served, tmp_path):
    add = partial(loom.score, big, to=tmp_path / "out", key="id", incremental=True)
    served.reset(0, lambda call: call.text == "row 7" and refusal(400, "The prompt is too long"))
    assert add(table(loom, 20)).wait(timeout=120, progress=False).count() == 19
    served.reset()
    assert is_whole(add(table(loom, 22)).wait(timeout=120, progress=False), 22)
    assert sorted(served.texts) == ["row 20", "row 21", "row 7"]


def test_images_go_from_a_column_and_from_a_job(loom, big, served, tmp_path):
    photos = loom.spark.createDataFrame([(1, picture()), (2, picture()[:40])], "id int, content binary")
    asking = {"template": "total? {content}"}
    job = loom.score(big, photos, to=tmp_path / "out", key="id", **asking)
    with pytest.warns(sl.ScoringWarning):
        scored = job.wait(timeout=120, progress=False)
    for frame in (scored, big.transform(photos, details=True, **asking)):
        good, bad = (row.prediction for row in sorted(frame.collect()))
        assert good.text == "TOTAL? " and "damaged" in bad.error
    assert list(map(sent_pictures, served.calls)) == [[("data:image/png", picture())]] * 2


def test_a_lasting_function_and_a_stream_call_it(loom, big, served, tmp_path):
    loom.create_function("big_team", "endpoint:big", template="Team for {it}?", choices=["cards", "billing"])
    try:
        assert loom.spark.sql("SELECT big_team('billing').text").head()[0] == "billing"
        assert {"name": "big_team", "model": "endpoint:big"}.items() <= next(
            each for each in loom.functions() if each["name"] == "big_team"
        ).items()
    finally:
        loom.drop_function("big_team")
    table(loom, 6).write.parquet(str(tmp_path / "in"))
    served.calls.clear()
    stream = big.transform(
        loom.spark.readStream.schema("id long, prompt string").parquet(str(tmp_path / "in"))
    )
    writing = stream.writeStream.option("checkpointLocation", str(tmp_path / "log")).trigger(
        availableNow=True
    )
    assert writing.start(str(tmp_path / "out")).awaitTermination(120)
    assert is_whole(loom.spark.read.parquet(str(tmp_path / "out")), 6) and once_each(served, 6)


def test_it_is_evaluated(loom, big):
    rows = [{"q": "a", "a": "A"}, {"q": "b", "a": "no"}]
    assert big.evaluate(rows, prompt="q", completion="a", generate=True)["exact_match"] == 0.5
    chats = [{"chat": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "A"}]}]
    chatting = loom.endpoint("big", task=sl.CausalLM(messages="chat"))
    assert chatting.evaluate(chats, generate=True)["exact_match"] == 1
    pairs = [{"text": each, "text_pair": 2 * each} for each in "abc"]
    assert loom.endpoint("vectors").evaluate(pairs)["mrr"] == 1


def test_a_student_learns_its_answers(loom, big, served):
    rows = topic_rows(160)
    truth = {row["text"]: row["label"] for row in rows}
    served.answer = lambda call: saying(call, json.dumps({"answer": truth[call.text]}))
    asking = {"template": "{text}", "choices": sorted(set(truth.values()))}
    student = loom.train(
        tiny_encoder().as_uri(),
        [{"text": text} for text in truth],
        task=sl.TextClassification(),
        teacher="endpoint:big",
        teacher_options=asking,
        epochs=6,
        batch_size=8,
        workers=1,
        learning_rate=5e-3,
    ).wait(timeout=300, progress=False)
    assert student.evaluate(rows)["accuracy"] > 0.9 and sorted(served.texts) == sorted(truth)


def test_a_wrong_key_fails_a_query_at_once(loom, big, served):
    """With one task, since another would outlive the query and call during the next test."""
    served.answer = lambda call: refusal(401)
    with pytest.raises(sl.EndpointError, match="refuses the key"):
        big.evaluate(table(loom, 1000, 1), completion="prompt", generate=True)
    with pytest.raises(PySparkException, match="refuses the key"):
        big.transform(table(loom, 1000, 1)).collect()
    assert len(served.calls) < 100


@pytest.mark.parametrize("status", [402, 400])
def test_a_job_that_runs_out_of_credit_blames_no_row_and_is_resumed(loom, big, served, tmp_path, status):
    def answer(call):
        """The first row is never answered, and those after it are kept all the same."""
        if len(served.calls) > 100:
            return refusal(status, "There is no credit")
        return call.text == "row 0" and Reply({}, seconds=100)

    served.reset(0.01, answer)
    job = loom.score(big, table(loom, 300), to=tmp_path / "out", key="id")
    with pytest.raises(sl.EndpointError, match="no credit"):
        job.wait(timeout=120, progress=False)
    kept = {f"row {row.id}" for row in loom.spark.read.parquet(str(tmp_path / "out")).collect()}
    served.reset()
    assert is_whole(job.resume().wait(timeout=120, progress=False), 300)
    assert len(kept) > 50 and kept.isdisjoint(served.texts) and len(served.calls) == 300 - len(kept)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_job_stops_at_its_budget_and_goes_on_with_a_larger_one(loom, big, served, tmp_path, workers):
    """A row costs four tokens."""
    before = spent(loom.usage()[0])
    job = loom.score(big, table(loom, 200), to=tmp_path / "out", key="id", token_budget=300, workers=workers)
    for _ in range(2):
        with pytest.raises(sl.BudgetError, match="of its budget of 300"):
            job.resume().wait(timeout=120, progress=False)
        assert 300 <= 4 * len(served.calls) <= 300 + 4 * workers
    assert loom.spark.read.parquet(str(tmp_path / "out")).count() == len(served.calls)
    assert is_whole(job.resume(token_budget=800).wait(timeout=120, progress=False), 200) and once_each(
        served, 200
    )
    big.generate(["one two three"])
    [usage], cost = loom.usage(), Counter(calls=200, prompt_tokens=400, completion_tokens=400)
    assert spent(next(each for each in usage["jobs"] if each["id"] == job.id)) == cost
    assert job.info()["counts"]["prompt_tokens"] == 400
    job.delete()
    assert spent(loom.usage()[0]) - before == cost + Counter(calls=1, prompt_tokens=3, completion_tokens=3)


def test_a_budget_needs_an_endpoint_that_counts(loom, big, served, topics, tmp_path):
    with pytest.raises(sl.PlanError, match="token_budget"):
        loom.score(topics, [{"id": 1, "text": "a"}], to=tmp_path / "a", key="id", token_budget=5)
    served.answer = lambda call: Reply(usual(call).body | {"usage": None})
    with pytest.raises(sl.EndpointError, match="does not count its tokens"):
        loom.score(big, table(loom, 99), to=tmp_path / "b", key="id", token_budget=5).wait(progress=False)
    assert len(served.calls) == 1


@pytest.mark.parametrize("work", ["job", "query"])
def test_a_cancel_stops_the_calls_and_frees_the_share(loom, big, served, tmp_path, work):
    served.seconds, before, rows = 0.05, spent(loom.usage()[0]), table(loom, 100_000)
    if work == "job":
        cancel = loom.score(big, rows, to=tmp_path / "out", key="id").cancel
    else:

        def ask():
            with pytest.raises(PySparkException, match="CANCELED"):
                big.transform(rows).collect()

        threading.Thread(target=ask).start()
        cancel = loom.spark.interruptAll
    until(lambda: len(served.calls) > 50)
    cancel()
    until(lambda: time.monotonic() - served.calls[-1].began > 2)
    sent = len(served.calls)
    assert 0 < (spent(loom.usage()[0]) - before)["calls"] <= sent
    assert all(big.generate(list("abcdefgh"))) and len(served.calls) == sent + 8 < 10_000


def test_a_trusted_tenant_names_its_own(loom, served):
    mine = loom.endpoint(url=served.url, model="org/small", max_concurrent=2, extra_body={"user": "ada"})
    assert mine.generate(["a"], details=True)[0]["model"] == "endpoint:org-small"
    assert served.calls[0].body["user"] == "ada" and "authorization" not in served.calls[0].headers


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda loom, big: loom.endpoint("bgi"), "Did you mean 'big'"),
        (lambda loom, big: loom.endpoint("big", max_concurrent=999), "pass url and model"),
        (lambda loom, big: loom.endpoint("big", url="http://127.0.0.1:1", model="m"), "operator sets"),
        (lambda loom, big: loom.endpoint(url="file:///etc", model="m"), "url must be"),
        (lambda loom, big: loom.endpoint("big", task=sl.Embedding()), "its task is CausalLM"),
        (lambda loom, big: loom.endpoint("vectors", task=sl.Embedding(pooling="cls")), "pooling"),
        (lambda loom, big: loom.endpoint("vectors").generate(["a"]), "does not generate"),
        (lambda loom, big: big.transform(table(loom, 1), repetition_penalty=2), "repetition_penalty"),
        (lambda loom, big: big.forward(input_ids=[[1]]), "no logits"),
        (lambda loom, big: big.evaluate([{"prompt": "a", "completion": "b"}]), "generate=True"),
        (lambda loom, big: big.download("nowhere"), "cannot be downloaded"),
        (lambda loom, big: big.delete(), "cannot be deleted"),
        (lambda loom, big: big.share("bob"), "cannot be shared"),
        (lambda loom, big: big.set_alias("live"), "stored"),
        (lambda loom, big: loom.train(big, [{"text": "a"}], task=sl.CausalLM()), "cannot be trained"),
        (
            lambda loom, big: loom.train("endpoint:big", [{"text": "a"}], task=sl.CausalLM()),
            "cannot be trained",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_any_call(loom, big, served, call, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((sl.PlanError, sl.NotFoundError), match=said):
        call(loom, big)
    assert not served.calls
