"""JSON Lines, which streams, and JSON documents, which are read whole."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from sparkloom.cli.files import limits
from sparkloom.cli.files.records import Record, table_of_records
from sparkloom.cli.files.source import BLOCK_BYTES, Source
from sparkloom.cli.files.table import TableFile
from sparkloom.data.unicode import well_formed
from sparkloom_protos.errors import DataError

ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json(source: Source) -> TableFile:
    """Either kind, whatever the file is called: the two are often saved under each other's names."""
    if _is_json_lines(source):
        return table_of_records(source.name, "jsonl", "line", lambda: _line_records(source))
    characters = values = 0
    for piece in source.pieces(BLOCK_BYTES):
        characters, values = characters + len(piece), values + _most_values(piece)
        limits.check_document(
            source.name, characters, values, "Save it as JSON Lines, with a row on each line."
        )
    items = _items(_parse("".join(source.pieces(characters)), source, 1))
    if _is_squad(items):
        items = _squad_questions(items, source.name)

    def records() -> Iterator[Record]:
        return ((n, _record(item, f"{source.name}, record {n}")) for n, item in enumerate(items, 1))

    return table_of_records(source.name, "json", "record", records)


def _is_json_lines(source: Source) -> bool:
    lines = filter(None, map(str.strip, source.pieces(limits.ROW_CHARACTERS)))
    first, second = next(lines, None), next(lines, None)
    if first is None:
        raise DataError(f"{source.name} is empty.")
    if second is None or len(first) == limits.ROW_CHARACTERS or _most_values(first) > limits.ROW_VALUES:
        return source.options.format == "jsonl" and not first.startswith("[")
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return True


def _most_values(text: str) -> int:
    """Known without parsing, which would take the memory that the limits are there to save."""
    return text.count(",") + text.count("[") + text.count("{")


def _line_records(source: Source) -> Iterator[Record]:
    for number, line in enumerate(source.lines(progress=True), 1):
        if text := line.lstrip("\ufeff").strip():
            where = f"{source.name}, line {number}"
            if len(text) > limits.ROW_VALUES:
                limits.check_row(where, len(text), _most_values(text))
            yield number, _record(_parse(text, source, number), where)


def _parse(text: str, source: Source, first_line: int) -> Any:
    try:
        value = json.loads(
            text, strict=False, parse_constant=lambda name: None if name == "NaN" else float(name)
        )
        # Half an emoji, as in a text that was cut short, is not valid UTF-8.
        return well_formed(value) if ESCAPED_SURROGATE.search(text) else value
    except json.JSONDecodeError as error:
        where = f"{source.name}, line {first_line + error.lineno - 1}, character {error.colno}"
        near = text[max(error.pos - 15, 0) : error.pos + 15].strip()
        raise DataError(
            f"{where}: this is not valid JSON ({error.msg}, near {near!r}). "
            "Look for a missing quote, a trailing comma, a comment or a code fence."
        ) from None
    except (ValueError, RecursionError):
        raise DataError(f"{source.name}, line {first_line}: a value is too long or too deep.") from None


def _items(document: Any) -> list[Any]:
    """The rows of a list, of {"data": [...]}, or of the layouts that pandas and `datasets` write."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"}:
        columns, rows = document["columns"], document["data"]
        if _all_are(list, [columns, rows]) and _all_are(list, rows):
            return [dict(zip(map(str, columns), row, strict=False)) for row in rows]
    values = list(document.values())
    tables = [value for value in values if isinstance(value, list) and _all_are(dict, value)]
    if len(tables) == 1:
        return tables[0]
    if _all_are(dict, values) and all(set(value) == set(values[0]) for value in values):
        if all(key.isdigit() for key in values[0]):
            return [{name: column[key] for name, column in document.items()} for key in values[0]]
        return values
    if _all_are(list, values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _is_squad(items: list[Any]) -> bool:
    """In SQuAD's layout, articles hold paragraphs, and those hold questions."""
    first = items[0].get("paragraphs") if items and isinstance(items[0], dict) else None
    return isinstance(first, list) and any(isinstance(each, dict) and "qas" in each for each in first)


def _squad_questions(articles: list[Any], name: str) -> list[dict[str, Any]]:
    """A row for each. One that has no answer gets empty arrays."""
    rows = []
    for number, article in enumerate(articles, 1):
        try:
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    answers = [] if asked.get("is_impossible") else asked.get("answers") or []
                    rows.append(
                        {
                            "id": asked.get("id"),
                            "title": article.get("title"),
                            "question": asked["question"],
                            "context": paragraph["context"],
                            "answer": [each["text"] for each in answers],
                            "answer_start": [each.get("answer_start") for each in answers],
                        }
                    )
        except (KeyError, TypeError, AttributeError) as error:
            fault = f"{error} is missing" if isinstance(error, KeyError) else "a part has the wrong type"
            raise DataError(f"{name}, article {number}: this is not SQuAD's format, as {fault}.") from None
    return rows


def _all_are(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _record(item: Any, where: str) -> dict[str, Any]:
    if item is None or isinstance(item, str):
        return {"text": item}
    if not isinstance(item, dict):
        raise DataError(f'{where}: a row must be an object, such as {{"text": "..."}}, or a string.')
    if _is_too_deep(item, limits.JSON_DEPTH):
        raise DataError(f"{where}: values are nested over {limits.JSON_DEPTH} deep. Flatten them.")
    return item


def _is_too_deep(value: list[Any] | dict[str, Any], levels: int) -> bool:
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_too_deep(c, levels - 1) for c in children if isinstance(c, list | dict))
