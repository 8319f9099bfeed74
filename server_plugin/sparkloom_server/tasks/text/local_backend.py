"""The backend of a model whose weights are here: its task makes the tokens, and an engine runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.failures import NotFinite, RowError
from sparkloom_server.models.backend import Answers, Chat, Choice, Completion, Request
from sparkloom_server.models.decoding import DecodingSettings, Prompts, for_causal_model
from sparkloom_server.models.pictured import Pictured
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.text.base import TextInferenceTask
from sparkloom_server.tasks.text.chats import cells, images
from sparkloom_server.tasks.text.chats.cells import Room
from sparkloom_server.tasks.text.chats.template import ChatTemplate
from sparkloom_server.tasks.text.chats.turns import answer_tokens
from sparkloom_server.tasks.text.prompts.json_schema import answer_schema
from sparkloom_server.tasks.text.shortening import abridged
from sparkloom_server.tasks.vision.chat_images import ImageReader

# The share of the choices' probability that may be left uncomputed, unless all_scores asks for each.
_TOLERANCE = 1e-3
# Rows go to the engine once their images take this much.
_PIXEL_BYTES = 256 << 20
T = TypeVar("T")
# A prompt's tokens, and whether it was cut.
Fitted = tuple[list[int], bool]


@dataclass(frozen=True)
class Questions:
    """A request in the tokens of one model."""

    fit: Callable[[Room], Iterable[Fitted | RowError]]
    # The ways in which the model would write a given answer.
    spell: Callable[[str], list[list[int]]]
    # Whether the answer goes on from the prompt's text, and so may begin with a space.
    continued: bool


class LocalBackend:
    """A task that generates provides `questions`, and one that embeds `embed`. Any other takes `engine`."""

    def __init__(self, task: InferenceTask[Any], engine: Any) -> None:
        """`engine` also has TorchEngine's `generate` and `choose`, which only this class calls."""
        self._task = task
        self.engine = engine

    def generate(self, request: Request) -> Answers[list[list[Completion]]]:
        (task, questions), options = self._asked(request), request.options
        settings = DecodingSettings.resolve(options, for_causal_model(task.folder.generation_config))
        positions = task.written_positions
        room = Room(positions - settings.new_tokens(positions), positions - 1)
        asking = Prompts([], questions.continued)
        if options.HasField("schema"):
            schema = answer_schema(options.schema)
            asking = replace(asking, grammar=schema.grammar, largest=schema.largest)

        def write(ids: list[list[int]]) -> list[list[Completion]]:
            return self.engine.generate(replace(asking, ids=ids), options, task.tokenizer, positions)

        return _answers(questions.fit(room), write, [])

    def choose(self, request: Request) -> Answers[list[Choice | None]]:
        (task, questions), options = self._asked(request), request.options
        spellings = _spellings(questions, list(options.choices), task.written_positions // 2)
        most = task.written_positions - max(map(len, spellings))
        tolerance = None if options.text_only else 0 if options.all_scores else _TOLERANCE

        def pick(ids: list[list[int]]) -> list[Choice | None]:
            scores = self.engine.choose(ids, spellings, tolerance, options.batch_size)
            if not np.isfinite(scores).all():
                raise NotFinite
            return [Choice(int(row.argmax()), None if options.text_only else row) for row in scores]

        return _answers(questions.fit(Room(most, most)), pick, None)

    def embed(self, inputs: pa.ChunkedArray, options: InferenceOptions) -> Answers[pa.Array]:
        return self._task_for(options).embed(self.engine, inputs.to_pylist(), options)

    def _asked(self, request: Request) -> tuple[Any, Questions]:
        task = self._task_for(request.options)
        task.require_readable(request.chats)
        return task, task.questions(request)

    def _task_for(self, options: InferenceOptions) -> Any:
        length = self._task.length_option
        return self._task.with_max_length(getattr(options, length)) if length else self._task


def _answers(
    fitted: Iterable[Fitted | RowError], answer: Callable[[list[list[int]]], list[T]], failed: T
) -> Answers[list[T]]:
    """Pixels take far more room than files, so only some rows' are held at a time."""
    cut, errors, answered = list[bool](), list[str | None](), list[T]()
    waiting, held = list[list[int]](), 0
    for row in fitted:
        errors.append(str(row) if isinstance(row, RowError) else None)
        cut.append(not isinstance(row, RowError) and row[1])
        if not isinstance(row, RowError):
            waiting.append(row[0])
            held += row[0].pixels.nbytes if isinstance(row[0], Pictured) else 0
        if held >= _PIXEL_BYTES:
            answered += answer(waiting)
            waiting, held = [], 0
    values = iter(answered + (answer(waiting) if waiting else []))
    return Answers([failed if error else next(values) for error in errors], cut, errors)


def _spellings(questions: Questions, choices: list[str], longest: int) -> dict[tuple[int, ...], int]:
    """From the tokens of each way to write a choice to the choice's number."""
    spellings: dict[tuple[int, ...], int] = {}
    for number, choice in enumerate(choices):
        for tokens in questions.spell(choice):
            if not 0 < len(tokens) <= longest:
                raise PlanError(
                    f"The choice {choice!r:.80} has {len(tokens):,} tokens, not 1 to {longest:,}."
                )
            if (other := spellings.setdefault(tuple(tokens), number)) != number:
                raise PlanError(
                    f"This model's tokenizer cannot tell the choices {choices[other]!r:.80} and "
                    f"{choice!r:.80} apart. Reword one."
                )
    return spellings


def in_chat_template(
    task: TextInferenceTask[Any], template: ChatTemplate, request: Request, reader: ImageReader | None
) -> Questions:
    go_on = request.options.continue_final_message

    def fit(room: Room) -> Iterator[Fitted | RowError]:
        for chat, tools in zip_longest(request.chats, request.tools):
            encode = partial(template.prompt_ids, tools=tools, tokens=room.most, continue_final_message=go_on)
            if reader and images.files_in(chat):
                yield images.seen_prompt(reader, encode, chat, room)
            elif cells.has_cells(chat):
                yield cells.fit_cells(encode, chat, room)
            else:
                yield without_beginning(task, encode(chat), room)

    spell = partial(continuations, task) if go_on else lambda answer: [answer_tokens(template, answer)]
    return Questions(fit, spell, continued=go_on)


def fit_as_plain_text(
    task: TextInferenceTask[Any],
    frame: Callable[[list[int]], list[int]],
    chats: Sequence[Chat],
    room: Room,
    prefix: str = "",
) -> list[Fitted]:
    def encode(chat: Chat) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        text = abridged(task.tokenizer, prefix + cells.as_plain_text(chat), room.most)
        return frame(task.tokenizer(text, **options)["input_ids"])

    return [cells.fit_cells(encode, chat, room) for chat in chats]


def without_beginning(task: TextInferenceTask[Any], ids: list[int], room: Room) -> Fitted:
    """The special tokens that start every text stay."""
    excess, kept = len(ids) - room.beside(0), len(task.frame[0])
    return (ids[:kept] + ids[kept + excess :], True) if excess > 0 else (ids, False)


def continuations(task: TextInferenceTask[Any], answer: str) -> list[list[int]]:
    """Plain text has no end of a turn, and the answer may or may not follow a space."""
    return task.token_ids([answer, " " + answer])
