"""Models are compared on the same rows, and nothing about those rows flatters one of them."""

from xml.etree import ElementTree

import pytest
from pyspark.sql import functions as F
from sklearn import metrics

import sparkloom as sl
from sparkloom.data.tables import as_arrow
from tests.comparing import near
from tests.routers import logits_by_hand, router, tickets, weak_router
from tests.served import refusal, usual
from tests.server.tasks.jobs import train
from tests.server.tasks.text.text_models import causal, encoder, sentences, tagger, tiny, whole_words
from tests.topics import LABELS, topic_rows

ROWS = tickets(150)


@pytest.fixture(scope="module")
def pair(loom):
    return [loom.pretrained(folder.as_uri()) for folder in (weak_router(), router())]


@pytest.fixture(scope="module")
def compared(loom, pair):
    return loom.compare(pair, ROWS, by="region")


def by_scikit_learn(folder, rows):
    scores = logits_by_hand(folder, rows).double().softmax(-1).numpy()
    truth, guesses = [LABELS.index(row["label"]) for row in rows], scores.argmax(1)
    found = metrics.precision_recall_fscore_support(truth, guesses, average="macro", zero_division=0)
    return dict(zip(("precision", "recall", "f1"), map(float, found[:3]), strict=True)) | {
        "accuracy": metrics.accuracy_score(truth, guesses),
        "loss": metrics.log_loss(truth, scores),
    }


def column(figures, name, model=1):
    return {each["metric"]: each[name] for each in figures[model::2]}


def test_the_figures_are_scikit_learns_on_all_rows_and_in_each_slice(compared, pair):
    assert list(compared.slices) == ["<b>south</b>", "north", None]
    evaluation = pair[0].evaluate(ROWS, by="region")
    assert (evaluation.fingerprint, list(evaluation.slices)) == (compared.fingerprint, list(compared.slices))
    for region, figures in {"all": compared.figures, **compared.slices}.items():
        rows = [row for row in ROWS if region in ("all", row["region"])]
        old, new = by_scikit_learn(weak_router(), rows), by_scikit_learn(router(), rows)
        assert column(figures, "value", 0) == near(old) == evaluation.slices.get(region, evaluation)
        assert column(figures, "difference") == near({name: new[name] - old[name] for name in old})
        assert {each["rows"] for each in figures} == {len(rows)}
    assert set(column(compared.figures, "verdict").values()) == {"better"}
    assert (compared.metric, compared.warnings) == ("accuracy", [])


def test_it_prints_plots_and_gives_plain_data(compared):
    assert "95% interval" in str(compared) and "(null)" in str(compared)
    assert compared.to_pandas().shape == (10, 8)
    assert compared.to_pandas(slices=True)["slice"].tolist()[0] == "<b>south</b>"
    page = ElementTree.fromstring(compared._repr_html_())
    assert len(page.findall(".//{*}circle")) == 4
    assert [each.text for each in page.iter()].count("<b>south</b>") == 3


def test_order_partitions_and_batches_change_nothing_and_copies_narrow_nothing(loom, pair, compared):
    frame, key = (
        loom.spark.createDataFrame(as_arrow(ROWS[::-1])),
        "spark.sql.execution.arrow.maxRecordsPerBatch",
    )
    loom.spark.conf.set(key, 40)
    try:
        again = loom.compare(pair, frame.repartition(3))
    finally:
        loom.spark.conf.unset(key)
    assert (again.figures, again.fingerprint) == (near(compared.figures), compared.fingerprint)
    copied = loom.compare(pair, ROWS * 5)
    assert column(copied.figures, "low") == near(column(compared.figures, "low"))
    assert copied.fingerprint != compared.fingerprint


def test_rows_that_differ_at_each_reading_are_read_once(loom, pair):
    drawn = F.element_at(F.array(*map(F.lit, LABELS)), (F.crc32(F.expr("uuid()")) % 3 + 1).cast("int"))
    clock = F.expr("java_method('java.lang.System', 'nanoTime')")
    frame = loom.spark.createDataFrame(as_arrow(ROWS)).withColumn("label", drawn)
    same = loom.compare([pair[1], pair[1]], frame.where(F.crc32(clock) % 2 == 0))
    assert set(column(same.figures, "difference").values()) == {0}
    assert all(low < -1 / len(ROWS) for low in column(same.figures, "low").values())


def test_a_row_that_one_model_fails_on_is_left_out_for_all(loom, pair):
    rows, fragile = [*ROWS, {**ROWS[0], "text": None}], router(broken="likes").as_uri()
    kept = [row for row in ROWS if "likes" not in row["text"]]
    with pytest.warns(sl.EvaluationWarning) as caught:
        found = loom.compare([pair[0], fragile], rows)
    assert column(found.figures, "value", 0) == near(by_scikit_learn(weak_router(), kept))
    failed = len(ROWS) - len(kept)
    assert found.counts == {"rows": 151, "skipped_rows": 1, "failed_rows": failed}
    assert found.model_counts == [{}, {"failed_rows": failed, "newly_failed_rows": failed}]
    assert f"fails on {failed} row(s)" in str(caught[-1].message)


def test_a_label_that_one_model_lacks_counts_against_it_and_its_loss_is_not_compared(loom, pair):
    with pytest.warns(sl.EvaluationWarning) as caught:
        found = loom.compare([pair[1], router(labels=LABELS[:2]).as_uri()], ROWS)
    differences = column(found.figures, "difference")
    assert (differences["accuracy"], differences["loss"]) == (near(-1 / 3), None)
    assert "lacks labels that occur 50 time(s)" in str(caught[0].message)


def test_perplexities_over_other_tokens_are_not_compared(loom):
    models = [causal().as_uri(), causal("llama").as_uri(), causal(make_tokenizer=whole_words).as_uri()]
    with pytest.warns(
        sl.EvaluationWarning, match="No difference is given for the perplexity, accuracy, loss"
    ):
        found = loom.compare(models, {"text": sentences(40)})
    assert [each["difference"] is None for each in found.figures[:3]] == [True, False, True]


def test_it_says_which_rows_a_model_was_trained_on(loom, pair, topics, topics_job):
    with pytest.warns(sl.EvaluationWarning, match="topics:1 was trained on the inputs of"):
        found = loom.compare([pair[0], topics], [*topic_rows(240), *ROWS])
    assert found.model_counts[1]["trained_rows"] == topics_job.info()["counts"]["examples"]


def test_a_metric_of_the_users_own_decides_and_a_slice_may_be_too_poor_for_it(loom):
    def metrics_fn(predictions, labels):
        found = [each for each, label in zip(predictions, labels, strict=True) if label == "places"]
        return {"places_error": sum(each["scores"][2]["score"] < 0.4 for each in found) / len(found)}

    options = {"task": sl.TextClassification(), "metrics_fn": metrics_fn, "optimizer": sl.SGD(lr=1e-6)}
    models = [train(loom, each, tickets(9, seed=5), **options)[1] for each in (weak_router(), router())]
    found = loom.compare(models, ROWS, by="label", metric="places_error")
    assert (found.figures[1]["difference"], found.figures[1]["verdict"]) == (-1, "better")
    assert found.slices["people"] == [] != found.slices["places"]


def test_embedding_models_rank_one_sample_whatever_their_tokenizers(loom):
    folders = encoder(), tiny("bert", "AutoModel", whole_words)
    texts = [f"{text} {number:b}" for number, text in enumerate(sentences(2100, longest=2))]
    rows = {"text": texts, "text_pair": texts[::-1]}
    with pytest.warns(sl.EvaluationWarning, match="100 of 2,100 rows were left out"):
        found = loom.compare([loom.pretrained(each.as_uri(), task=sl.Embedding()) for each in folders], rows)
    assert {each["rows"] for each in found.figures} == {2000} and found.figures[1]["low"] is not None


def test_an_endpoint_is_asked_many_rows_at_once_and_compared_by_its_texts(loom, served):
    rows = [{"prompt": f"row {n}", "completion": f"ROW {n}", "odd": n % 2 == 1} for n in range(40)]
    served.seconds = 0.02
    served.answer = lambda call: refusal(400) if call.text == "row 7" else usual(call)
    local = loom.pretrained(causal().as_uri(), task=sl.CausalLM(prompt="prompt", completion="completion"))
    with pytest.warns(sl.EvaluationWarning, match="endpoint:big fails on 1 row"):
        found = loom.compare([local, "endpoint:big"], rows, by="odd", generate=True, max_new_tokens=4)
    decided = found.figures[1]
    assert (decided["metric"], decided["value"], decided["rows"], decided["verdict"]) == (
        "rougeL",
        1,
        39,
        "better",
    )
    assert list(found.slices) == [False, True] and served.most_in_flight > 2
    # After a refusal, a probe may ask whether the endpoint answers at all.
    asked = sorted(text for text in served.texts if text.startswith("row "))
    assert asked == sorted(row["prompt"] for row in rows)


def test_what_cannot_be_compared_is_refused(loom, pair):
    def named(text):
        return loom.pretrained(router().as_uri(), task=sl.TextClassification(text=text))

    numbered = [row | {"id": number, "list": [1]} for number, row in enumerate(ROWS)]
    for models, options, words in [
        (pair[:1], {}, "two or more"),
        (pair * 5, {}, "from 2 to 8"),
        (pair, {"metric": "acuracy"}, "Did you mean 'accuracy'"),
        (pair, {"by": "regoin"}, "Did you mean 'region'"),
        (pair, {"by": "list"}, "Slice by text"),
        (pair, {"by": "id"}, "over 100 different values"),
        ([pair[0], tagger().as_uri()], {}, "cannot be compared"),
        ([named("text_a"), named("text_b")], {}, "Pass text="),
    ]:
        with pytest.raises((sl.PlanError, sl.DataError), match=words):
            loom.compare(models, numbered, **options)
    with pytest.raises(sl.DataError, match="over 100 different values"):
        pair[0].evaluate(numbered, by="id")
    with pytest.raises(sl.DataError, match="no usable rows"):
        loom.compare(pair, as_arrow(ROWS)[:0])
