"""The options of the calls that run a model. Keywords, flags and their help all follow from these keys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from sparkloom.transport.spark import Column, DataType


class RunOptions(TypedDict, total=False):
    """What `evaluate` takes even if it does not generate."""

    batch_size: int | None
    """The most rows in one forward pass. By default, batches are sized by their tokens or pixels."""
    precision: Literal["auto", "fp32", "bf16", "int8"] | None
    """By default "auto": the type that the model is stored in, with TF32 on a GPU. "int8" is faster on an
    x86 CPU, and a little less exact."""
    max_length: int | None
    """The most tokens of a text that are read; by default the task's. For a model that generates, it limits
    the answer as in transformers."""


class GenerateOptions(TypedDict, total=False):
    """For a model that writes text. Decoding is as in transformers, and follows the generation config."""

    template: str | Column | None
    """A question for every row, with the names of columns in braces. The model then reads those columns."""
    system: str | None
    """A system message before each question."""
    examples: Iterable[tuple[Any, Any]] | None
    """Few-shot examples, as pairs: the values of the template's columns, and the answer."""
    chat: bool | None
    """Whether prompts go through the model's chat template. A string is then a turn of the user's."""
    choices: Sequence[str] | None
    """The answer is the likeliest of these. Adds the field `score`."""
    schema: str | DataType | Mapping[str, Any] | type | None
    """The answer is JSON of this type: Spark DDL or a JSON Schema, or in Python also a Spark type or a
    pydantic class. Adds the field `value`."""
    max_new_tokens: int | None
    """The most tokens in an answer. 256 if nothing else sets a limit."""
    min_new_tokens: int | None
    """An answer does not end before it has this many tokens."""
    min_length: int | None
    """The same, but a causal model's prompt counts too."""
    max_input_length: int | None
    """For Seq2Seq: the most tokens of an input that are read."""
    max_image_size: int | None
    """For a model that sees: the most pixels along an image's longer side. Smaller is often faster."""
    do_sample: bool | None
    """Draws each token at random, instead of taking the likeliest."""
    temperature: float | None
    """Divides the logits before sampling. Below 1, answers vary less."""
    top_k: int | None
    """Samples from the K likeliest tokens; 0 turns that off. A masked LM adds K `candidates` to each mask."""
    top_p: float | None
    """Samples from the fewest tokens whose probabilities add up to this."""
    min_p: float | None
    """Samples from the tokens that have at least this share of the likeliest one's probability."""
    typical_p: float | None
    """Samples from the most typical tokens, up to this total probability."""
    seed: int | None
    """Makes a sample depend only on the model, the options and the prompt. In a scoring job with an
    agreement, it picks the rows that teach and test the student."""
    num_beams: int | None
    """Above 1, a beam search of this width."""
    length_penalty: float | None
    """A beam's score is divided by its length to this power, so a higher value favours longer answers."""
    early_stopping: bool | None
    """Ends a beam search as soon as `num_beams` answers are complete."""
    num_return_sequences: int | None
    """Adds the field `sequences`, with this many answers."""
    repetition_penalty: float | None
    """Above 1, makes the tokens that have already occurred less likely."""
    no_repeat_ngram_size: int | None
    """No run of this many tokens occurs twice."""
    suppress_tokens: int | Sequence[int] | None
    """The ids of tokens that are never written."""
    forced_bos_token_id: int | None
    """The id of the first token to write, such as a translation's language."""
    stop_strings: str | Sequence[str] | None
    """An answer ends with the first of these, which stays in its text unless an endpoint wrote it."""
    eos_token_id: int | Sequence[int] | None
    """The ids of the tokens that end an answer."""
    continue_final_message: bool | None
    """Continues a chat's last message instead of starting a new assistant turn."""
    chat_template_kwargs: Mapping[str, Any] | None
    """Variables for the chat template. They add to those that the model was trained with."""


class PredictOptions(RunOptions, GenerateOptions, total=False):
    """The options of every call that predicts. One that does not apply to the model's task is an error."""

    details: bool | None
    """Adds the fields `error`, `truncated` and `model`. A row that fails then has them too, and is not
    null."""
    all_scores: bool | None
    """Adds the field `scores`, with a `label` and a `score` for every class."""
    text_only: bool | None
    """With `choices`: a model on the cluster finds the same `text` faster, and leaves `score` null. It is the
    default where only the `text` of a Column is used."""
    logits: bool | None
    """For a classifier or a regression: adds the field `logits`, in the order of the model's labels."""
    threshold: float | None
    """Reports only the labels, boxes or entities with at least this score. By default 0.5, or 0 for
    entities."""
    token_ids: bool | None
    """Adds the ids of the generated, or filled-in, tokens."""
    logits_to_keep: int | None
    """For `forward`: gives logits for only the last N tokens."""
    prompt: str | None
    """For an embedding model or a reranker: text to put before each text, or the name of a prompt that the
    model stores. In a chat template it is the system message."""
    truncate_dim: int | None
    """For an embedding model: keeps the first N values of each vector, and does not normalize them again."""
    language: str | None
    """For a multilingual speech model: the language that is spoken, such as "de"."""


class ColumnOptions(TypedDict, total=False):
    """The column to read for the task's field of this name, if it is not the one from training."""

    text: str
    text_pair: str
    label: str
    labels: str
    prompt: str
    completion: str
    messages: str
    tools: str
    chosen: str
    rejected: str
    negative: str
    score: str
    question: str
    context: str
    answer: str
    answer_start: str
    image: str
    boxes: str
    audio: str
    features: str


class EvaluateOptions(RunOptions, ColumnOptions, GenerateOptions, total=False):
    """The options of `evaluate`. Those for writing text need generate=True."""
