"""A job's encoded examples, as `job.examples()` gives them."""

from __future__ import annotations

import html
from dataclasses import dataclass
from itertools import groupby

from sparkloom.display import notebook
from sparkloom.display.text import printable
from sparkloom.options.messages import as_dict
from sparkloom_protos.v1 import jobs_pb2

_NONE = "There are no examples to show. Only tasks that read text have them, while the job's data is kept."


@dataclass(frozen=True)
class Span:
    """A stretch of an example, decoded from its tokens.

    Attributes:
        role: The part of the example that it belongs to, such as "text" or "label".
        text: With its special tokens.
        tokens: How many tokens it has.
        trained: Whether it counts in the loss.
        label: What the model learns to say of it, if not the text itself: a tag, or a mask's token.
    """

    role: str
    text: str
    tokens: int
    trained: bool
    label: str | None = None


@dataclass(frozen=True, repr=False)
class Example:
    """One example as the model is trained on it."""

    spans: tuple[Span, ...]

    @property
    def text(self) -> str:
        """All of its text, trained or not."""
        return "".join(span.text for span in self.spans)

    @property
    def trained(self) -> list[str]:
        """What the model learns to write or to say: one string for each stretch that counts in the loss."""
        return [span.text if span.label is None else span.label for span in self.spans if span.trained]

    def __repr__(self) -> str:
        return self._marked("⟦", "⟧", in_html=False)

    def _marked(self, start: str, end: str, *, in_html: bool) -> str:
        def shown(span: Span) -> str:
            text = printable(span.text if span.label is None else f"{span.text} → {span.label}")
            text = html.escape(text) if in_html else text
            return start + text + end if span.trained else text

        parts = {role: "".join(map(shown, run)) for role, run in groupby(self.spans, lambda span: span.role)}
        return "\n".join(text if len(parts) == 1 else f"{role}: {text}" for role, text in parts.items())


class Examples(list[Example]):
    """Prints each example with its trained tokens between ⟦ and ⟧. A notebook highlights them."""

    def __repr__(self) -> str:
        return "\n\n".join(f"{_title(n, each)}\n{each!r}" for n, each in enumerate(self, 1)) or _NONE

    def _repr_html_(self) -> str:
        marked = (each._marked("<mark>", "</mark>", in_html=True) for each in self)
        parts = (f'<pre style="white-space:pre-wrap">{text}</pre>' for text in marked)
        return notebook.panel("Examples, with what is trained highlighted" if self else _NONE, *parts)


def examples_from(found: jobs_pb2.ExampleList) -> Examples:
    return Examples(Example(tuple(Span(**as_dict(span)) for span in each.spans)) for each in found.examples)


def _title(number: int, example: Example) -> str:
    tokens = sum(span.tokens for span in example.spans)
    trained = sum(span.tokens for span in example.spans if span.trained)
    return f"Example {number}: {tokens:,} tokens" + (f", {trained:,} of them ⟦trained⟧" if trained else "")
