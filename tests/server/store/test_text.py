import pyarrow as pa
import pytest

from sparkloom_server.store.arrow_streams import with_valid_text

# A Latin-1 byte, and a lone surrogate as the JVM may write it.
RAW = [b"skipped", b"caf\xe9", None, b"a\xed\xa0\x80", "né".encode()]
READ = [None if text is None else text.decode(errors="replace") for text in RAW]


@pytest.mark.parametrize(
    ("type_of", "value_of"),
    [
        (lambda text: text, lambda text: text),
        (pa.list_, lambda text: text and [text, text]),
        (
            lambda text: pa.list_(pa.struct({"content": text, "n": pa.int8()})),
            lambda text: [{"content": text, "n": 1}],
        ),
        (lambda text: pa.struct({"content": text}), lambda text: text and {"content": text}),
        (lambda text: pa.map_(pa.int8(), text), lambda text: text and [(1, text)]),
    ],
)
def test_bytes_that_are_not_utf8_are_replaced_at_any_depth(type_of, value_of):
    column = pa.array(map(value_of, RAW), type_of(pa.binary())).view(type_of(pa.string()))[1:]
    assert with_valid_text(pa.table({"text": column}))["text"].to_pylist() == list(map(value_of, READ[1:]))
