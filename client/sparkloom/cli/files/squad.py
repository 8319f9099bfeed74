"""SQuAD's layout, in which articles hold paragraphs, and those hold questions."""

from __future__ import annotations

from typing import Any

from sparkloom_protos.errors import DataError


def is_squad(items: list[Any]) -> bool:
    first = items[0].get("paragraphs") if items and isinstance(items[0], dict) else None
    return isinstance(first, list) and any(isinstance(each, dict) and "qas" in each for each in first)


def questions_in(articles: list[Any], name: str) -> list[dict[str, Any]]:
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
