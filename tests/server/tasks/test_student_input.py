"""How the inputs of a large model become the one that its student reads."""

import base64
import json

import pyarrow as pa
import pytest

import sparkloom as sl
from sparkloom_protos.cells import CELL_TYPE
from sparkloom_server.coordinator.ingest import frames
from sparkloom_server.tasks.student_input import chosen_inputs, student_input
from tests.server.tasks.vision import pictures

PHOTO, OTHER = (pictures.file_of(pictures.noise(8, 8, seed)) for seed in range(2))
TEXT, BYTES = pa.string(), pa.binary()
FILE = pa.struct({"bytes": BYTES, "path": TEXT})
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "first"},
    {"role": "assistant", "content": "second"},
    {"role": "user", "content": "last"},
]


def texts(*columns):
    return student_input(list(map(pa.array, columns)), images=False).to_pylist()


def images(column):
    return student_input([pa.array(column)], images=True).to_pylist()


def showing(url):
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


def inline(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


@pytest.mark.parametrize(
    ("types", "wanted", "chosen"),
    [
        ([TEXT, pa.int64(), pa.list_(pa.float32())], None, (False, [0, 1, 2])),
        ([TEXT, FILE, BYTES], None, (True, [1])),
        ([TEXT, pa.list_(BYTES), pa.date32()], False, (False, [0, 2])),
        ([CELL_TYPE], None, (False, [0])),
        ([TEXT, CELL_TYPE], True, (True, [1])),
    ],
)
def test_the_types_choose_the_inputs(types, wanted, chosen):
    assert chosen_inputs(types, images=wanted) == chosen


def test_a_sample_tells_what_the_types_do_not():
    def chosen(*columns, **options):
        return chosen_inputs([each.type for each in columns], sample=columns, **options)

    word, photo = (
        pa.array([None, dict(zip(CELL_TYPE.names, cell, strict=True))], CELL_TYPE)
        for cell in (("cat", None), (None, [PHOTO]))
    )
    assert chosen(word, photo) == (True, [1])
    assert chosen(word, photo, images=False) == (False, [0])
    assert chosen(pa.array([b"text as bytes"])) == (False, [0])
    assert chosen(pa.array([b"Not found", PHOTO])) == (True, [0])
    assert chosen(chat := pa.array([showing(inline(PHOTO))])) == (True, [0])
    assert chosen(chat, images=False) == (False, [0])
    with pytest.raises(sl.PlanError, match=r"reads images, and .* none. Pass student="):
        chosen(word, pa.array([CHAT]), images=True)
    with pytest.raises(sl.PlanError, match=r"reads text, and .* only images"):
        chosen(photo, images=False)


def test_cells_are_joined_and_a_null_stays_null():
    found = texts(["cat", None, "", "dog"], [1, 2, 3, None], [["a"], [], [], []])
    assert found == ['cat\n1\n["a"]', None, "\n3\n[]", None]


@pytest.mark.parametrize(
    "written",
    [
        CHAT,
        json.dumps(CHAT),
        list(map(json.dumps, CHAT)),
        [{"from": each["role"].replace("user", "human"), "value": each["content"]} for each in CHAT],
    ],
    ids=["structs", "JSON", "messages in JSON", "ShareGPT"],
)
def test_a_chat_starts_with_its_last_question(written):
    assert texts([written]) == ["last\nsecond\nfirst"]


def test_records_that_have_a_role_are_no_chat():
    assert texts([[{"role": "Hamlet", "actor": "Ada"}]]) == ['[{"role":"Hamlet","actor":"Ada"}]']


def test_an_image_in_each_form():
    assert images([PHOTO, None]) == images([{"bytes": PHOTO, "path": "a"}, None]) == [PHOTO, None]
    assert images([[OTHER, PHOTO], []]) == [OTHER, None]
    assert images([showing(inline(PHOTO)) + showing(inline(OTHER))]) == [OTHER]
    assert images([b"P1 1 1 0"]) == [b"P1 1 1 0"]
    assert texts([showing(inline(PHOTO))]) == ["What?"]


def test_a_bad_row_costs_only_itself():
    assert images([showing("photo.png"), showing("data:;base64,A"), showing(inline(PHOTO))]) == [
        *(None, None),
        PHOTO,
    ]
    assert texts([[{"role": None, "content": "a"}, CHAT[1]], CHAT[:1], CHAT[:2]]) == [None, None, "first"]
    assert texts([PHOTO, b"cat"]) == [None, "cat"]
    assert texts(pa.array([b"a\xff", b"b"]).view(TEXT)) == ["a\ufffd", "b"]
    assert texts(pa.array([2**31 - 1, 0], pa.date32())) == [None, "1970-01-01"]
    assert texts(['[{"role": "user", "content": "a\\ud800"}]', '[{"' + "[" * 10**5])[0] == "a?"
    assert texts([{"file": PHOTO}, {"file": None}]) == [None, '{"file":null}']


def test_columns_read_alike_as_they_are_as_cells_and_in_a_prompt(loom):
    values = [
        *("'cat'", "7", "true", "DATE'2024-02-03'", "TIMESTAMP'2024-02-03 04:05:06.5'"),
        *("TIMESTAMP_NTZ'2024-02-03 04:05:06'", "1.50", "0.1F", "2.5D", "1.5E10", "1E-4", "DOUBLE('NaN')"),
        *(
            "array('a', 'b')",
            "array(0.5D)",
            "named_struct('a', 1, 'b', NULL)",
            "map('k', 1)",
            "BINARY('cat')",
        ),
    ]
    frame = loom.spark.range(1).selectExpr(*(f"{value} AS c{number}" for number, value in enumerate(values)))
    cells = frames.by_role(frame, {name: name for name in frame.columns}, {}, as_text=frame.columns)[0]
    template = "Is " + " or ".join(f"{{{name}}}" for name in frame.columns) + " a pet?"
    prompts = frame.select(sl.prompt(template, system="Be brief."))
    [as_cells], [in_prompt], [plain] = (
        student_input(each.toArrow().columns, images=False).to_pylist() for each in (cells, prompts, frame)
    )
    assert as_cells.startswith("cat\n7\ntrue\n2024-02-03\n")
    assert plain.split("\n") == in_prompt.split("\n") == as_cells.split("\n")
