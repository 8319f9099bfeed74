"""Tasks that label a text, or find something in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import tasks_pb2, text_tasks_pb2


@dataclass(frozen=True, kw_only=True)
class TextClassification(Task):
    """One or several labels, or a number, for a text or a pair of texts.

    Attributes:
        text: The column of texts.
        label: The column of labels. Predictions come back in its type.
        text_pair: The column with the second text of each pair.
        problem_type: By default the label column decides: an array of labels is multi-label, and
            floating point is regression.
        max_length: Tokens past this are cut off. By default, the model's limit.
        class_weights: Each label's weight in the loss, or "balanced" for the inverse of its frequency.
        label_names: The model's classes, in order. Integer labels, and the positions of multi-hot labels,
            stand for them.
    """

    text: str = input_column("text")
    label: str = training_column("label")
    text_pair: str | None = input_column(None)
    problem_type: (
        Literal["single_label_classification", "multi_label_classification", "regression"] | None
    ) = None
    max_length: int | None = None
    class_weights: Mapping[Any, float] | Literal["balanced"] | None = None
    label_names: Sequence[str] | None = None

    _message_type = tasks_pb2.TextClassification
    _kind = "text_classification"
    _regresses = True
    _pipeline_tag = "text-classification"
    _takes_pairs = True


@dataclass(frozen=True, kw_only=True)
class TokenClassification(Task):
    """A tag for each word, and the entities that the tags mark.

    Attributes:
        text: The column of strings, or of arrays of words.
        label: The column with an array of tags, one a word, such as "B-PER".
        max_length: The tokens in one window; a longer text takes several. By default, the model's limit.
        stride: The tokens that neighbouring windows share. By default a quarter, up to 128.
        aligned: The labels are already one id a token, special tokens included, with -100 for none.
        label_names: The model's classes, in order. Integer labels stand for them.
        split_on_whitespace: Whether a string's words end only at whitespace, rather than where the
            tokenizer splits. By default, true for a model that is trained on strings.
    """

    text: str = input_column("text", cells="words")
    label: str = training_column("label", cells="tags")
    max_length: int | None = None
    stride: int | None = None
    aligned: bool = False
    label_names: Sequence[str] | None = None
    split_on_whitespace: bool | None = None

    _message_type = text_tasks_pb2.TokenClassification
    _kind = "token_classification"
    _pipeline_tag = "token-classification"


@dataclass(frozen=True, kw_only=True)
class ZeroShotClassification(Task):
    """Your own labels for a text, from a model that was trained for natural language inference.

    Attributes:
        text: The column of texts.
        labels: The labels to choose from. Required.
        hypothesis_template: The claim that is tested for each label, which stands in for {}.
        multi_label: Judges each label on its own, so that a text may have any number of them.
        label: For `evaluate`, the column with the right labels.
        max_length: Tokens of a text past this are cut off. By default, the model's limit.
    """

    text: str = input_column("text")
    labels: Sequence[str] = ()
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False
    label: str = training_column("label")
    max_length: int | None = None

    _message_type = text_tasks_pb2.ZeroShotClassification
    _kind = "zero_shot_classification"
    _pipeline_tag = "zero-shot-classification"
    _trains = False
    _rows_per_call = 512

    def _values(self) -> dict[str, Any]:
        if isinstance(self.labels, str):
            raise PlanError(f"labels must be a list, not {self.labels!r:.80}.")
        return super()._values()


@dataclass(frozen=True, kw_only=True)
class QuestionAnswering(Task):
    """The part of a document that answers a question.

    Attributes:
        question: The column of questions.
        context: The column of documents, which may be longer than the model takes.
        answer: The column of answers, or of arrays of acceptable ones. Null or empty means there is none.
        answer_start: The column with each answer's offset in its document, in characters from 0. By
            default, an answer is taken where it first occurs.
        max_length: The tokens in a window, with the question. By default 384, or the model's limit.
        stride: The tokens by which windows overlap. By default 128, or a third of a shorter window.
        max_answer_length: The most tokens in an answer. By default 30.
        allow_no_answer: Whether the answer may be empty. By default, only if the model was trained here.
    """

    question: str = input_column("question")
    context: str = input_column("context")
    answer: str = training_column("answer")
    answer_start: str | None = training_column(None, cells="numbers")
    max_length: int | None = None
    stride: int | None = None
    max_answer_length: int | None = None
    allow_no_answer: bool | None = None

    _message_type = text_tasks_pb2.QuestionAnswering
    _kind = "question_answering"
    _pipeline_tag = "question-answering"
    _rows_per_call = 1024


@dataclass(frozen=True, kw_only=True)
class MaskedLM(Task):
    """Fills in masked tokens, as BERT is pre-trained to.

    Attributes:
        text: The column of texts. For inference they hold "[MASK]", or the model's own mask token.
        max_length: The most tokens in an example. By default, the model's limit.
        packing: Joins texts into blocks of max_length for training, so that none is cut off. By
            default a block has at most 1,024 tokens.
        mlm_probability: The share of tokens to predict, drawn anew at each step.
    """

    text: str = input_column("text")
    max_length: int | None = None
    packing: bool = False
    mlm_probability: float = 0.15

    _message_type = text_tasks_pb2.MaskedLM
    _kind = "masked_lm"
    _pipeline_tag = "fill-mask"
