"""Tokenizing no more of a huge text than is read. A tokenizer needs some 350 bytes for each character."""

from __future__ import annotations

import re
from os.path import commonprefix
from typing import Any

from sparkloom_server.executor.failures import RowError

# The tokens beside a cut may differ from the whole text's. WordPiece's longest word has 100.
_MARGIN = 128
_CHARACTERS_A_TOKEN, _LONGEST_STEP = 6, 16_384
# What a piece is tokenized beside, so that its edge is not taken for the edge of a text.
_CONTEXT = 256
# Past this many times the limit, two texts of a pair count as equally long.
_MOST_COMPARED = 64
_PIECE, _LONGEST_WHOLE = 1 << 18, 2_000_000
# Below so many characters, finding a text's two ends would cost more than tokenizing the whole.
_FEWEST_ABRIDGED, _ABRIDGED_A_TOKEN = 20_000, 16
_WORD_END = re.compile(r"\S(?= \S)")


def shortened(tokenizer: Any, texts: list[str], tokens: int, side: str = "right") -> list[str]:
    """Parts of the texts with the same first `tokens` tokens, or the same last ones if `side` is "left".

    A part has more than `tokens` tokens if its text has. A short text comes back as it is.
    """
    wanted = tokens + _MARGIN
    return [
        _part(tokenizer, text, wanted, side) if len(text) > _CHARACTERS_A_TOKEN * wanted else text
        for text in texts
    ]


def shortened_pairs(
    tokenizer: Any, texts: list[str], pairs: list[str], tokens: int, side: str = "right"
) -> tuple[list[str], list[str]]:
    """Where both texts are cut, the longer gets the odd token, so it must stay the longer."""
    parts = shortened(tokenizer, texts, tokens, side), shortened(tokenizer, pairs, tokens, side)
    for row, wholes in enumerate(zip(texts, pairs, strict=True)):
        own = [each[row] for each in parts]
        if tuple(own) == wholes or len(_ids(tokenizer, min(own, key=len))) < tokens // 2 - _MARGIN:
            continue
        compared = shortened(tokenizer, list(wholes), _MOST_COMPARED * tokens, side)
        first, second = (len(_ids(tokenizer, text)) for text in compared)
        longer = int(first <= second)
        least = max(tokens, len(_ids(tokenizer, own[1 - longer])))
        [parts[longer][row]] = shortened(tokenizer, [wholes[longer]], least, side)
    return parts


def abridged(tokenizer: Any, text: str, tokens: int) -> str:
    """A text with the same first and the same last `tokens` tokens, and with more if this one has."""
    if len(text) <= _FEWEST_ABRIDGED + _ABRIDGED_A_TOKEN * tokens:
        return text
    [start], [end] = (shortened(tokenizer, [text], tokens, side) for side in ("right", "left"))
    return start + end if len(start + end) < len(text) else text


def whole_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """All the tokens of each text, without special ones."""
    usual = iter(_ids(tokenizer, short) if (short := [text for text in texts if len(text) <= _PIECE]) else ())
    return [next(usual) if len(text) <= _PIECE else _in_pieces(tokenizer, text) for text in texts]


def require_readable_whole(texts: list[str]) -> None:
    """For a task that needs the place of every token, and so cannot take a text in pieces."""
    if (longest := max(map(len, texts))) > _LONGEST_WHOLE:
        raise RowError(
            f"A text has {longest:,} characters, and this task reads at most {_LONGEST_WHOLE:,}. "
            "Split it into several rows."
        )


def _ids(tokenizer: Any, text: str | list[str]) -> Any:
    return tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _part(tokenizer: Any, text: str, wanted: int, side: str) -> str:
    # To keep a text's end, the same walk goes over its mirror image.
    way, step = -1 if side == "left" else 1, min(_CHARACTERS_A_TOKEN * wanted, _LONGEST_STEP)
    text, kept, found = text[::way], "", 0
    for start in range(0, len(text), step):
        piece, context = text[start : start + step], kept[-_CONTEXT:]
        before, after = _ids(tokenizer, [context[::way], (context + piece)[::way]])
        # White space may give no token, and nor does the rest of an unknown word.
        kept += piece if after != before or not kept else piece[-1]
        if (found := found + len(after) - len(before)) > wanted:
            break
    return kept[::way]


def _in_pieces(tokenizer: Any, text: str) -> list[int]:
    ids, start = list[int](), 0
    while start < len(text):
        word = _WORD_END.search(text, start + _PIECE // 2, start + _PIECE)
        end = word.end() if word else start + _PIECE
        lead = max(0, start - _CONTEXT)
        before, after = _ids(tokenizer, [text[lead:start], text[lead:end]])
        # A cut inside a word may change the tokens before it.
        same = len(commonprefix([before, after]))  # noqa: RUF071
        ids[len(ids) - len(before) + same :] = after[same:]
        start = end
    return ids
