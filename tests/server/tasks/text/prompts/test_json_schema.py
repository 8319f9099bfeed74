import json
import shutil
from datetime import date
from decimal import Decimal
from types import SimpleNamespace
from typing import Literal

import jsonschema
import pyarrow as pa
import pydantic
import pytest
import torch
from pyspark.sql import types

import sparkloom as sl
from sparkloom.options.schemas import json_schema
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.engines.generation.json_guide import JsonGuides
from sparkloom_server.tasks.text.local_backend import LocalBackend
from sparkloom_server.tasks.text.prompts.json_schema import answer_schema
from tests.server.tasks.by_hand import as_pretrained
from tests.server.tasks.text.prompts.asking import ask, chat_folder, chat_model, chat_tokenizer
from tests.server.tasks.text.text_models import encoder_decoder, sentences

SAMPLING = {"do_sample": True, "seed": 1, "temperature": 3.0, "top_k": 0}


class Place(pydantic.BaseModel):
    zip: str = pydantic.Field(pattern="^[0-9]{2}$")


class Booking(pydantic.BaseModel):
    size: int = pydantic.Field(ge=1, le=12)
    meal: Literal["lunch", "tea"] | None
    at: list[Place] = pydantic.Field(max_length=1)
    day: date
    paid: bool = True


class Tree(pydantic.BaseModel):
    branches: list["Tree"]


def of_field(schema):
    return json.dumps({"type": "object", "properties": {"a": schema}, "required": ["a"]})


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
def test_a_random_model_writes_valid_values(model_type, options):
    answers = ask(
        chat_model(model_type), sentences(12), schema=json_schema(Booking, None), chat=True, **options
    )
    assert {answer["finish_reason"] for answer in answers} == {"stop"}
    for answer in answers:
        jsonschema.validate(json.loads(answer["text"]), Booking.model_json_schema())
        assert answer["value"] == Booking.model_validate_json(answer["text"]).model_dump()


@pytest.mark.parametrize(
    ("kind", "arrow_type"),
    [
        (types.ByteType(), pa.int8()),
        (types.IntegerType(), pa.int32()),
        (types.LongType(), pa.int64()),
        (types.FloatType(), pa.float32()),
        (types.DecimalType(5, 2), pa.decimal128(5, 2)),
        (types.DecimalType(38, 18), pa.decimal128(38, 18)),
        (types.DecimalType(3, 0), pa.decimal128(3, 0)),
        (types.VarcharType(3), pa.string()),
        (types.TimestampType(), pa.timestamp("us", "UTC")),
        (types.TimestampNTZType(), pa.timestamp("us")),
        (types.ArrayType(types.BooleanType()), pa.list_(pa.bool_())),
        (types.MapType(types.StringType(), types.ShortType()), pa.map_(pa.string(), pa.int16())),
    ],
    ids=str,
)
def test_whatever_is_written_fits_the_spark_type(kind, arrow_type):
    schema = json_schema(types.StructType().add("a", kind, nullable=False), None)
    assert answer_schema(schema).arrow_type == pa.struct({"a": arrow_type})
    answers = ask(chat_model(), sentences(24), schema=schema, max_new_tokens=100, **SAMPLING)
    assert all((answer["value"] is None) == (answer["finish_reason"] == "length") for answer in answers)
    assert any(answer["value"] and answer["value"]["a"] is not None for answer in answers)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"type": "integer", "format": "int32"}, "-2147483648", "2147483648"),
        ({"type": "integer"}, "999999999999999", "9223372036854775808"),
        ({"type": "number", "format": "decimal(4,2)"}, "-99.99", "1.001"),
        ({"type": "number", "format": "decimal(4,2)"}, "1.5", "100"),
        ({"type": "number", "format": "decimal(4,2)", "multipleOf": 0.25}, "1.75", "1.76"),
        ({"type": "number", "format": "decimal(4,1)", "multipleOf": 0.25}, "1.5", "1.75"),
        ({"type": "number", "format": "decimal(9,5)"}, "0.00001", "0.000001"),
        ({"type": "number", "format": "decimal(38,18)"}, "0.123456789", "0.1234567891"),
        ({"type": "number", "minimum": 1}, "10.5", "10e-9"),
        ({"type": "string", "format": "time"}, '"23:59:59Z"', '"23:59:60Z"'),
        ({"type": "string"}, '"é\\n"', '"\\ud800"'),
        ({"enum": [1, 2.5, None]}, "2.5", "2"),
        ({"properties": {"b": {"type": "boolean"}}}, '{"b":true}', '{"c": true}'),
    ],
)
def test_the_grammar_ends_where_the_type_does(schema, good, bad):
    tokenizer = chat_tokenizer()
    guides = JsonGuides(tokenizer, answer_schema(of_field(schema)).grammar, [0])

    def ending(value):
        guide = guides.new()
        return [guide.advance(token) for token in tokenizer(f'{{"a": {value}}}').input_ids][-1]

    assert (ending(good), ending(bad)) == ("stop", "error")


def allowed_after(schema, text):
    """The characters that may come next."""
    tokenizer, answer = chat_tokenizer(), answer_schema(json.dumps(schema))
    guide = JsonGuides(tokenizer, answer.grammar, [0], answer.largest).new()
    assert not any(guide.advance(token) for token in tokenizer(text).input_ids)
    guide.restrict(scores := torch.zeros(len(tokenizer)))
    return set(tokenizer.decode(scores.isfinite().nonzero()[:, 0]))


@pytest.mark.parametrize(
    ("form", "text", "digits"),
    [
        ("double", "[6.02e2", "0123456789"),
        ("double", "[1e30", "012345678"),
        ("double", "[-2E+30", "01234567"),
        ("double", "[1e-99", "0123456789"),
        ("double", "[1e99", ""),
        ("float", "[1e3", "012345678"),
        ("float", "[" + "9" * 38, ""),
    ],
)
def test_no_digit_may_make_a_number_infinite(form, text, digits):
    allowed = allowed_after({"type": "array", "items": {"type": "number", "format": form}}, text)
    assert allowed & set("0123456789]") == {*digits, "]"}


def test_a_string_may_hold_any_number():
    schema = {"type": "object", "additionalProperties": {"type": "number"}}
    assert "9" in allowed_after(schema, '{"\\"1e99')


def test_an_answer_that_breaks_its_schema_after_all_is_that_rows_error():
    # Below 1 by its digits, and 1 as a double.
    text, (task, _) = "0." + "9" * 20, chat_model()
    options = InferenceOptions(schema='{"type": "number", "minimum": 0, "exclusiveMaximum": 1}')
    engine = SimpleNamespace(
        generate=lambda *_: [[{"text": each, "finish_reason": "stop"}] for each in (text, "0.5")]
    )
    answers = task.predictor(options).answers(LocalBackend(task, engine), pa.table({"text": ["a", "b"]}))
    assert [(each["value"], each["finish_reason"]) for each in answers.values.to_pylist()] == [
        (None, "error"),
        (0.5, "stop"),
    ]
    assert "breaks its schema" in answers.errors[0]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    legs: int = 4


class Bird(pydantic.BaseModel):
    kind: Literal["bird"] = "bird"
    legs: int = 2


class Owner(pydantic.BaseModel):
    pet: Cat | Bird
    tagged: Cat | Bird = pydantic.Field(Bird(), discriminator="kind")
    paid: Decimal = Decimal("1.10")
    owed: Decimal | None = pydantic.Field(None, max_digits=5, decimal_places=2)


def test_a_value_has_the_defaults_of_its_own_branch_and_a_decimal_is_one():
    schema = answer_schema(json_schema(Owner, None))
    assert [schema.arrow_type[name].type for name in ("paid", "owed")] == [
        pa.decimal128(38, 18),
        pa.decimal128(5, 2),
    ]
    for text in ('{"pet": {"kind": "bird"}, "owed": 0.3}', '{"pet": {}, "tagged": {"kind": "bird"}}'):
        assert schema.parse(text) == Owner.model_validate_json(text).model_dump()
    assert "}" not in allowed_after(json.loads(json_schema(Owner, None)), '{"pet": {}, "tagged": {')


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_models_own_bans_hold_within_a_schema_and_its_shape_of_a_text_does_not(model_type, tmp_path):
    folder = shutil.copytree(chat_folder(model_type), tmp_path / "model")
    banned, opening = chat_tokenizer()(["abc", '"']).input_ids
    settings = {"suppress_tokens": banned[:2], "begin_suppress_tokens": opening, "no_repeat_ngram_size": 1}
    settings |= {"bad_words_ids": [banned[2:]]} if model_type == "bloom" else {"suppress_tokens": banned}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    schema = '{"type": "string", "pattern": "^[a-d]{4}$"}'
    answers = ask(as_pretrained(sl.CausalLM(), folder), sentences(4), schema=schema)
    assert {answer["value"] for answer in answers} == {"dddd"}


def test_a_row_that_runs_out_of_tokens_has_no_value():
    (answer,) = ask(chat_model(), ["a"], schema=json_schema(Booking, None), max_new_tokens=7)
    assert answer == {"text": '{"size"', "finish_reason": "length", "value": None}


def test_an_encoder_decoder_follows_a_schema_if_its_tokenizer_can():
    schema = of_field({"type": "boolean"})
    (answer,) = ask(as_pretrained(sl.Seq2Seq(), encoder_decoder("bart")), ["a"], schema=schema)
    assert answer["value"] == json.loads(answer["text"])
    with pytest.raises(PlanError, match="tokenizer"):
        ask(as_pretrained(sl.Seq2Seq(), encoder_decoder("t5")), ["a"], schema=schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            of_field({"type": "array", "items": {"type": "string"}, "uniqueItems": True}),
            "value.a: .*uniqueItems",
        ),
        (of_field({"type": "string", "not": {"const": "x"}}), "value.a: .*not"),
        (of_field({"type": "string", "format": "isbn"}), "value.a: .*isbn"),
        (of_field({"type": "integer", "minimum": 2, "maximum": 1}), "value.a: .*minimum"),
        (of_field({"type": ["string", "integer"]}), "value.a: a column has one type"),
        (of_field({}), "value.a: it has no type"),
        (of_field({"type": "object"}), "value.a: an object needs properties"),
        (of_field({"type": "integer", "default": "x"}), "value.a: its default"),
        (of_field({"$ref": "other.json"}), "only into the schema itself"),
        (of_field({"type": "integer", "default": 1.5}), "value.a: its default"),
        (of_field({"type": "array", "items": {"type": "string"}, "default": "ab"}), "value.a: its default"),
        (of_field({"type": "number", "format": "float", "default": 1e39}), "value.a: its default"),
        ('{"type": "number", "default": 1e999}', "1e999 is not a finite number"),
        (of_field({"type": "number", "format": "decimal(40,2)"}), "value.a: .*up to 38 digits"),
        (pydantic.RootModel[pydantic.PastDate], "now_op on a date"),
        (pydantic.RootModel[dict[int, int]], "keys are not strings"),
        (
            of_field({"type": "number", "format": "decimal", "multipleOf": "1e999999999"}),
            "multipleOf cannot be",
        ),
        (of_field({"type": "number", "multipleOf": 0}), "value.a: multipleOf cannot be 0"),
        (Tree, "value.branches.*refers to itself"),
        (types.StructType().add("a", types.BinaryType()), "value.a: JSON has no binary"),
        ('{"type": ', "not a valid JSON Schema"),
        (int, "schema must be DDL"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, message):
    with pytest.raises(PlanError, match=message):
        answer_schema(json_schema(schema, None))


KEYS = [f"k{number}" for number in range(5000)]


def repeated(schema, times):
    properties = {name: {"$ref": "#/$defs/a"} for name in KEYS[:times]}
    return {"properties": properties, "$defs": {"a": schema}}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "additionalProperties": {"type": "string"}, "required": KEYS},
        {"properties": {"a": {"type": "string"}}, "required": KEYS},
        repeated({"type": "object", "additionalProperties": {"type": "string"}, "required": KEYS[:900]}, 300),
        repeated({"enum": KEYS}, 300),
        repeated({"type": "string", "pattern": "(?i)" + "[^a]" * 500}, 300),
        repeated({"type": "array", "items": {"type": "string"}, "default": KEYS}, 200),
        {"type": "string", "anyOf": [{}] * 15000, **dict.fromkeys(KEYS[:2000], 1)},
        {"type": "string", "not": {"oneOf": [{"enum": KEYS}] * 2}},
    ],
    ids=["map", "struct", "maps", "enums", "patterns", "defaults", "branches", "not"],
)
def test_a_costly_schema_is_refused_before_it_is_compiled(schema, monkeypatch):
    monkeypatch.delattr("llguidance.LLMatcher")
    with pytest.raises(PlanError, match=r"fields wide|written out|not is not supported"):
        answer_schema(json.dumps(schema))
