import json
from datetime import date
from typing import Literal

import jsonschema
import pyarrow as pa
import pydantic
import pytest
from pyspark.sql import types

import sparkloom as sl
from sparkloom.options.schemas import json_schema
from sparkloom_protos.errors import PlanError
from sparkloom_server.inference.engines.generation.json_guide import JsonGuides
from sparkloom_server.tasks.text.prompts.json_schema import answer_schema
from tests.server.tasks.by_hand import as_pretrained
from tests.server.tasks.text.prompts.asking import ask, chat_model, chat_tokenizer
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
        (Tree, "value.branches.*refers to itself"),
        (types.StructType().add("a", types.BinaryType()), "value.a: JSON has no binary"),
        ('{"type": ', "not a valid JSON Schema"),
        (int, "schema must be DDL"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, message):
    with pytest.raises(PlanError, match=message):
        answer_schema(json_schema(schema, None))
