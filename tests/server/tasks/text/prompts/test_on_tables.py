"""Prompts, choices and schemas through a real server."""

import re
from datetime import date
from decimal import Decimal

import pydantic
import pytest
import sacrebleu
from pyspark.errors import AnalysisException
from rouge_score.rouge_scorer import RougeScorer

import sparkloom as sl
from sparkloom_protos.v1.service_pb2 import Call
from tests.comparing import near
from tests.server.tasks.jobs import train, values_of
from tests.server.tasks.text.prompts.asking import chat_folder
from tests.server.tasks.text.text_models import encoder_decoder, sentences

TEMPLATE = "Day {day}, {post.body}?"
ROWS = [
    {"day": n, "post": {"body": text}} for n, text in enumerate(["the cat", "a {day}<end>", None, "x" * 999])
]
CHOICES = ["a", "b", "ab"]
DDL = "ok boolean not null, day date not null, price decimal(3,1) not null"


@pytest.fixture(scope="module")
def model(loom):
    return loom.pretrained(chat_folder().as_uri())


@pytest.fixture(scope="module")
def table(loom):
    return loom.spark.createDataFrame(ROWS, "day int, post struct<body string>")


def question():
    return sl.prompt(TEMPLATE, system="Be brief.", examples=[({"day": 9, "post.body": "hi"}, "a")])


@pytest.mark.parametrize("options", [{"max_new_tokens": 4}, {"choices": CHOICES}, {"schema": DDL}], ids=str)
def test_a_column_a_list_a_table_and_sql_give_the_same_answers(loom, model, table, options):
    answers = values_of(table, model.generate(question(), **options))
    assert [answer is None for answer in answers] == [False, False, True, False]
    options = {"template": question(), **options}
    assert model.generate(ROWS, **options) == near(answers)
    assert model.generate([(row["day"], row["post"]["body"]) for row in ROWS], **options) == near(answers)
    assert values_of(model.transform(table, **options), "prediction") == near(answers)
    assert values_of(table, model(**options)) == near(answers)
    model.register("asked", **options)
    assert values_of(loom.spark.sql("SELECT asked(day, post.body) a FROM {t}", t=table), "a") == near(answers)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_values_are_typed_in_each_precision(model, table, precision):
    typed = table.select(model.generate(question(), schema=DDL, precision=precision).value.alias("v"))
    assert typed.dtypes == [("v", "struct<ok:boolean,day:date,price:decimal(3,1)>")]
    assert [isinstance(row.v and row.v.day, date) for row in typed.collect()] == [True, True, False, True]
    exact, found = (
        model.generate(["cat " * 20 + text for text in "xyz"], chat=True, choices=CHOICES, precision=each)
        for each in ("fp32", precision)
    )
    assert found == near(exact, 0.05)


def test_a_pydantic_decimal_is_a_decimal_column(model, table):
    price = pydantic.condecimal(gt=0, lt=3, max_digits=3, decimal_places=2, multiple_of=Decimal("0.25"))
    bill = pydantic.create_model("Bill", price=(price, ...))
    prices = table.select(model.generate(question(), schema=bill).value.price.alias("price")).dropna()
    assert prices.dtypes == [("price", "decimal(3,2)")]
    assert len([bill(**row.asDict()) for row in prices.collect()]) == 3


def test_a_column_computes_the_score_only_if_more_than_its_text_is_used(model, table):
    def asks_for_text_only(column):
        call = Call.FromString(column.to_plan(None).unresolved_extract_value.child.extension.value)
        return call.call.options.text_only

    expected = values_of(table, model.generate(question(), choices=CHOICES))
    answer = model.generate(question(), choices=CHOICES)
    text = answer.text
    assert asks_for_text_only(text)
    assert values_of(table, text) == [each and each["text"] for each in expected]
    both = table.select(text, answer.score)
    assert not asks_for_text_only(text)
    assert [score for _, score in both.collect()] == near([each and each["score"] for each in expected])
    # Spark names each function's result once.
    assert len(set(re.findall(r"pythonUDF\d+#\d+", both._explain_string()))) == 1
    plain = model.generate(ROWS, template=question(), choices=CHOICES, text_only=True)
    assert plain == [each and each | {"score": None} for each in expected]


def test_a_stream_is_asked_too(loom, model, table, tmp_path):
    table.write.json(str(tmp_path / "in"))
    stream = loom.spark.readStream.schema(table.schema).json(str(tmp_path / "in"))
    answer = model.generate(question(), choices=CHOICES).text
    writing = stream.select("day", answer).writeStream.format("memory").queryName("asked_stream")
    assert writing.trigger(availableNow=True).start().awaitTermination(120)
    assert sorted(loom.spark.table("asked_stream").collect()) == table.select("day", answer).collect()


def test_lora_learns_the_answers_to_a_prompt(loom, model):
    rows = loom.spark.createDataFrame(
        [("cat", "ab"), ("dog", "b"), ("mat", "a")] * 4, "word string, answer string"
    )
    ask = sl.prompt("Is it {word}", system="S")
    options = {"lora": sl.LoRA(r=16, target_modules="all-linear"), "learning_rate": 1e-2, "epochs": 60}
    task = sl.CausalLM(prompt="ask", completion="answer")
    _, tuned = train(loom, model, rows.withColumn("ask", ask), task=task, **options)
    assert values_of(rows, tuned.generate(ask, choices=CHOICES).text) == values_of(rows, "answer")
    assert tuned.evaluate(rows.withColumn("ask", ask), generate=True, choices=CHOICES)["exact_match"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{dya}"}, "no column 'dya'. Did you mean 'day'"),
        ({"template": 'Say {"a": 1} of {day}'}, "Write {{ and }}"),
        ({"template": "{day"}, "braces do not match"),
        ({"template": "Hello"}, "names no column"),
        ({"examples": [("one", "a")]}, "Example 1 has no 'post.body'"),
        ({"examples": ["one"]}, "examples must be pairs"),
        ({"choices": CHOICES, "text_only": True, "all_scores": True}, "text_only leaves out the scores"),
        ({"choices": []}, "choices is empty"),
        ({"choices": "a,b"}, "choices must be a list"),
        ({"choices": ["a", "a"]}, "must all differ"),
        ({"choices": ["a", " "]}, "not blank"),
        ({"choices": CHOICES, "schema": DDL}, "no use for schema with choices"),
        ({"schema": DDL, "num_beams": 2}, "no use for num_beams with schema"),
        ({"schema": "city strng"}, "schema is not DDL.*STRNG"),
        ({"schema": {"type": "string", "format": "isbn"}}, "cannot be enforced at value.*isbn"),
    ],
    ids=str,
)
def test_mistakes_are_named_before_any_row_runs(model, table, options, message):
    with pytest.raises(sl.PlanError, match=message):
        model.transform(table, **{"template": TEMPLATE, **options})


def test_spark_names_an_unknown_column_of_a_prompt(model, table):
    with pytest.raises(AnalysisException, match="dya"):
        _ = table.select(model.generate(sl.prompt("{dya}"))).schema


@pytest.mark.parametrize("kind", ["seq2seq", "chat"])
def test_text_metrics_are_the_libraries_however_the_rows_are_partitioned(loom, kind):
    texts, options = sentences(18, longest=5), {"max_new_tokens": 24, "do_sample": True, "seed": 1}
    if kind == "chat":
        model = loom.pretrained(chat_folder().as_uri(), task=sl.CausalLM(messages="messages"))
        options["suppress_tokens"] = [token for token in range(261) if token not in (65, 66, 221)]
    else:
        model = loom.pretrained(encoder_decoder().as_uri())
        options["suppress_tokens"] = [0, 1, 2, 3, *range(22, 51)]
    answers = [each["text"] for each in model.generate(texts, **options)]
    references = [answer + " cat" * (n % 3) if n % 4 else texts[n] for n, answer in enumerate(answers)]
    rows = [
        (text, label, [("user", text), ("assistant", label)])
        for text, label in zip(texts, references, strict=True)
    ]
    schema = "text string, label string, messages array<struct<role string, content string>>"
    frame = loom.spark.createDataFrame([*rows, (None, "cat", None)], schema)
    rouge = list(map(RougeScorer(["rouge1", "rouge2", "rougeL"]).score, references, answers))
    expected = {name: sum(each[name].fmeasure for each in rouge) / 18 for name in rouge[0]}
    expected["bleu"] = sacrebleu.corpus_bleu(answers, [references]).score
    expected["chrf"] = sacrebleu.corpus_chrf(answers, [references]).score
    expected["exact_match"] = 4 / 18
    assert all(expected.values())
    for partitions in (1, 5):
        found = model.evaluate(frame.repartition(partitions), generate=True, **options)
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-12)
        assert (found.counts["generated_rows"], "loss" in found) == (18, True)


def test_evaluate_generates_only_where_there_are_answers(model, topics):
    rows = [{"text": "a", "label": "b"}]
    with pytest.raises(sl.PlanError, match="plain texts have none"):
        model.evaluate(rows, generate=True)
    with pytest.raises(sl.PlanError, match="does not generate text"):
        topics.evaluate(rows, generate=True)
    with pytest.raises(sl.PlanError, match="unless generate=True"):
        model.evaluate(rows, max_new_tokens=3)
