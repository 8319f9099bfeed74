"""Each oversized file is refused by a process that has far too little memory to hold it."""

import gzip
import io
import json
import os
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkloom.cli.files import limits, open_table
from sparkloom_protos.errors import DataError

MIB = 1 << 20
# One process reads them all, since starting it takes longer than any refusal.
READ_EACH = """
import gc, io, json, resource, sys
from pathlib import Path
import pyarrow as pa, pyarrow.parquet as pq
from sparkloom.cli.files import ReadOptions, open_table
from sparkloom_protos.errors import DataError

# Arrow reserves addresses for its allocator and its threads when it is first used.
pq.write_table(pa.table({"a": ["b"]}), sink := io.BytesIO())
pq.read_table(sink)
in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (600 << 20),) * 2)
errors = {}
for path in sorted(Path(sys.argv[1]).iterdir()):
    gc.collect()  # Or what the last file left would count against this one.
    try:
        with open_table(path, ReadOptions(wanted=("text",))) as file:
            file.read()
    except DataError as error:
        errors[path.name] = str(error)
print(json.dumps(errors))
"""


def zipped(start, repeated):
    """2 GiB of `repeated`. Gzip members may follow one another, so only one MiB is ever compressed."""
    return gzip.compress(start) + gzip.compress(repeated * (MIB // len(repeated))) * 2048


def workbook(rows, shared=()):
    """With these pieces of XML as its rows, and as its one shared string."""
    plain, content = io.BytesIO(), io.BytesIO()
    openpyxl.Workbook().save(plain)
    space = b'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    kind = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    old = zipfile.ZipFile(plain)
    parts = {name: [old.read(name)] for name in old.namelist()} | {
        "xl/worksheets/sheet1.xml": [
            b"<worksheet %s><sheetData>" % space,
            *rows,
            b"</sheetData></worksheet>",
        ],
        "xl/sharedStrings.xml": [b"<sst %s><si><t>" % space, *shared, b"</t></si></sst>"],
    }
    override = b'<Override PartName="/xl/sharedStrings.xml" ContentType="%s"/></Types>' % kind
    parts["[Content_Types].xml"] = [old.read("[Content_Types].xml").replace(b"</Types>", override)]
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, pieces in parts.items():
            with archive.open(name, "w") as part:
                part.writelines(pieces)
    return content.getvalue()


def parquet(texts):
    content = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), content, compression="zstd", write_statistics=False)
    return content.getvalue()


SHARED_CELL = b'<row><c t="s"><v>0</v></c></row>'
CHARACTERS, VALUES = "50,000,000 characters in a row", "2,000,000 values in a row"
# The search for a file's encoding ends at this letter. In ASCII it unzips 256 MiB.
E = "é".encode()
FILES = {
    "line.csv.gz": (lambda: zipped(b"text\n", b"a"), CHARACTERS),
    "line.tsv.gz": (lambda: zipped(b"", b"\xc3\xa9"), CHARACTERS),
    "line.txt.gz": (lambda: zipped(E, b"a "), CHARACTERS),
    "line.conll.gz": (lambda: zipped(E, b"a "), CHARACTERS),
    "line.jsonl.gz": (lambda: zipped(b'{"text": "' + E, b"a"), CHARACTERS),
    "open_quote.csv.gz": (lambda: zipped(b'text\n"' + E, b"a" * 1023 + b"\n"), CHARACTERS),
    "cells.csv": (lambda: b"text\n" + b"ab," * 15_000_000, VALUES),
    "columns.csv": (lambda: b"text" + b",a" * 200_000, "100,000 columns"),
    "values.jsonl": (lambda: b'{"text": [' + b"[]," * 15_000_000 + b"[]]}", VALUES),
    "keys.jsonl": (
        lambda: b"".join(b'{"text": "a", "%d": 1}\n' % n for n in range(50_000)),
        "limit is 1,000",
    ),
    "cell.json.gz": (lambda: zipped(b'[{"text": "' + E, b"a"), "250,000,000 characters"),
    "values.json.gz": (lambda: zipped(b'["%s",' % E, b"{},"), "20,000,000 values"),
    "sentence.conll.gz": (lambda: zipped(E, b"word " * 7 + b"O\n"), VALUES),
    "cell.xlsx": (lambda: workbook([SHARED_CELL], [b"a" * MIB] * 100), "unpacks to over 100 times"),
    "repeats.xlsx": (lambda: workbook([SHARED_CELL] * 5000, [b"a" * MIB]), "250,000,000 characters"),
    "zipped.xlsx.gz": (lambda: zipped(b"PK\x03\x04", b"a"), "512 MiB when unzipped"),
    "cell.parquet": (lambda: parquet(["a" * 60 * MIB]), CHARACTERS),
    "page.parquet": (lambda: parquet(["a" * 260 * MIB, *"bcdefgh"]), "unpacks to over 15 times"),
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oversized")
    for name, (content, _) in FILES.items():
        (folder / name).write_bytes(content())
    # glibc would reserve 64 MiB of addresses for each of Arrow's threads, whenever that first runs.
    env = {**os.environ, "MALLOC_ARENA_MAX": "1"}
    result = subprocess.run(
        [sys.executable, "-c", READ_EACH, folder], capture_output=True, text=True, env=env
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's address space")
@pytest.mark.parametrize("name", FILES)
def test_an_oversized_file_is_refused_by_its_limit(errors, name):
    assert name in errors[name]
    assert FILES[name][1] in errors[name]


@pytest.mark.parametrize(
    ("limit", "name", "content", "message"),
    [
        ("ROW_CHARACTERS", "a.json", b'["a", "%s"]' % (b"a" * 3000), "record 2 is over"),
        ("ROW_CHARACTERS", "a.parquet", parquet([*"abcd", "a" * 3000, *"efgh"]), "row 5 is over"),
        ("ROW_CHARACTERS", "a.xlsx", workbook([SHARED_CELL] * 2, [b"a" * 3000]), "row 2 is over"),
        ("UNZIPPED_BYTES", "a.xlsx", workbook([SHARED_CELL]), "when unzipped"),
        ("DOCUMENT_VALUES", "a.xlsx", workbook([b'<row><c r="XFD1"><v>1</v></c></row>']), "2,000 values"),
        ("TABLE_BYTES", "a.txt", b"word\n" * 1000, "in the needed columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_other_limits_when_set_low(tmp_path, monkeypatch, limit, name, content, message):
    monkeypatch.setattr(limits, limit, 2000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message), open_table(tmp_path / name) as file:
        file.read()
