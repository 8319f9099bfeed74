"""For each task, a tiny model and a problem that it can learn. No column has its default name."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests.server.tasks.audio import recordings
from tests.server.tasks.students import student_folder
from tests.server.tasks.text import text_models
from tests.server.tasks.vision import pictures
from tests.topics import TOPIC_WORDS, tiny_encoder, topic_rows


@dataclass(frozen=True)
class Case:
    kind: str
    # Of the task.
    fields: dict
    # Makes the base model's folder.
    model: Callable
    # From a count and a seed to rows. A row's first `inputs` columns are the model's input.
    rows: Callable
    # The transformers class that opens a download.
    auto_class: str | None
    metrics: set[str]
    # An input that is there, but holds nothing.
    blank: object = ""
    options: dict = field(default_factory=dict)
    lr: float = 5e-3
    inputs: int = 1
    # Whether a download's files say what its task is.
    recognised: bool = True
    # Whether the training loss measures the gain on the job's own start, and so begins anew in each job.
    relative_loss: bool = False
    # The task's message, where the client would not send its fields as they are.
    message: dict | None = None

    @property
    def task(self):
        # The device tests use these cases where the client cannot be imported.
        from sparkloom.tasks import TASKS

        return TASKS[self.kind](**self.fields)


def _topics(first, second):
    def rows(count, seed):
        return [{first: row["text"], second: row["label"]} for row in topic_rows(count, seed=seed)]

    return rows


def _tagged(count, seed):
    tags = {"ada": "B-PER", "bob": "B-PER", "paris": "B-LOC", "rome": "B-LOC"}
    sentences = [row["text"].split() for row in topic_rows(count, seed=seed)]
    return [{"words": words, "tags": [tags.get(word, "O") for word in words]} for words in sentences]


def _with_blanks(count, seed):
    return [{"body": f"{row['text']} [MASK]"} for row in topic_rows(count, seed=seed)]


def _pairs(count, seed):
    rows = topic_rows(count, seed=seed)
    return [{"query": row["text"], "match": " ".join(TOPIC_WORDS[row["label"]])} for row in rows]


def _scored_pairs(count, seed):
    """Every other row pairs a text with the words of its own topic."""
    rows, topics = topic_rows(count, seed=seed), list(TOPIC_WORDS)
    return [
        {"query": row["text"], "match": " ".join(TOPIC_WORDS[topic]), "fits": int(topic == row["label"])}
        for number, row in enumerate(rows)
        for topic in [topics[(number + number % 2) % 3]]
    ]


def _questions(count, seed):
    rows = topic_rows(count, seed=seed)
    return [{"asked": "yes", "page": f"the {row['text']} park", "found": "park"} for row in rows]


def _preferences(count, seed):
    return [{"ask": row["text"], "good": "yes", "bad": "no"} for row in topic_rows(count, seed=seed)]


def _pictures(*columns):
    def rows(count, seed):
        table = pictures.rectangles(count, seed).select(["image", *columns])
        return table.rename_columns(["photo", *(f"its {name}" for name in columns)]).to_pylist()

    return rows


def _points(count, seed):
    chance = random.Random(seed)
    points = [[chance.gauss(0, 1), chance.gauss(0, 1)] for _ in range(count)]
    return [{"point": point, "above": point[1] > point[0]} for point in points]


def small_network():
    from torch import nn

    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))


_CLASSES = {"accuracy", "f1", "precision", "recall"}
_TOKENS = {"accuracy", "perplexity"}

CASES = {
    "text-classification": Case(
        "text-classification",
        {"text": "body", "label": "topic"},
        tiny_encoder,
        _topics("body", "topic"),
        "AutoModelForSequenceClassification",
        _CLASSES,
    ),
    "token-classification": Case(
        "token-classification",
        {"text": "words", "label": "tags"},
        tiny_encoder,
        _tagged,
        "AutoModelForTokenClassification",
        _CLASSES,
        blank=[],
    ),
    "causal-lm": Case(
        "causal-lm",
        {"prompt": "question", "completion": "answer"},
        text_models.causal,
        _topics("question", "answer"),
        "AutoModelForCausalLM",
        _TOKENS,
        options={"max_new_tokens": 6},
    ),
    "masked-lm": Case(
        "masked-lm", {"text": "body"}, text_models.masked, _with_blanks, "AutoModelForMaskedLM", _TOKENS
    ),
    "seq2seq": Case(
        "seq2seq",
        {"text": "source", "label": "target"},
        text_models.encoder_decoder,
        _topics("source", "target"),
        "AutoModelForSeq2SeqLM",
        _TOKENS,
        options={"max_new_tokens": 6},
    ),
    "embedding": Case(
        "embedding",
        {"text": "query", "text_pair": "match"},
        tiny_encoder,
        _pairs,
        "AutoModel",
        {"accuracy", "mrr"},
    ),
    "embedding-with-scores": Case(
        "embedding",
        {"text": "query", "text_pair": "match", "score": "fits"},
        tiny_encoder,
        _scored_pairs,
        "AutoModel",
        {"spearman", "pearson"},
    ),
    "reranking": Case(
        "reranking",
        {"text": "query", "text_pair": "match", "label": "fits"},
        tiny_encoder,
        lambda count, seed: [{**row, "fits": "cat" in row["match"]} for row in _scored_pairs(count, seed)],
        "AutoModelForSequenceClassification",
        {"map", "mrr", "ndcg"},
        inputs=2,
        recognised=False,
    ),
    "question-answering": Case(
        "question-answering",
        {"question": "asked", "context": "page", "answer": "found"},
        tiny_encoder,
        _questions,
        "AutoModelForQuestionAnswering",
        {"exact_match", "f1"},
        inputs=2,
    ),
    "preference": Case(
        "preference",
        {"prompt": "ask", "chosen": "good", "rejected": "bad"},
        text_models.causal,
        _preferences,
        "AutoModelForCausalLM",
        {"accuracy", "margin"},
        options={"max_new_tokens": 6},
        lr=1e-3,
        recognised=False,
        relative_loss=True,
    ),
    **{
        f"speech-recognition-{name}": Case(
            "speech-recognition",
            {"audio": "sound", "label": "said"},
            model,
            recordings.spoken_rows,
            auto_class,
            {"wer", "cer"},
            blank=b"",
        )
        for name, model, auto_class in [
            ("ctc", recordings.tiny_ctc, "AutoModelForCTC"),
            ("whisper", recordings.tiny_whisper, "AutoModelForSpeechSeq2Seq"),
        ]
    },
    "image-classification": Case(
        "image-classification",
        {"image": "photo", "label": "its label"},
        lambda: pictures.tiny_image_model("vit"),
        _pictures("label"),
        "AutoModelForImageClassification",
        _CLASSES,
        blank=b"",
        lr=1e-3,
    ),
    "object-detection": Case(
        "object-detection",
        {"image": "photo", "boxes": "its boxes", "labels": "its labels"},
        lambda: pictures.tiny_image_model("yolos"),
        _pictures("boxes", "labels"),
        "AutoModelForObjectDetection",
        {"map", "map_50", "map_75", "mar_100"},
        blank=b"",
        options={"threshold": 0.0},
        lr=1e-3,
    ),
    "custom-task": Case(
        "custom-task",
        {"model_fn": small_network, "loss": "cross_entropy", "features": "point", "label": "above"},
        lambda: None,
        _points,
        None,
        _CLASSES,
        blank=[None, None],
        message={
            "model_fn": {"import_path": f"{__name__}:small_network"},
            "features": [{"columns": ["point"]}],
            "label": "above",
            "loss_name": "cross_entropy",
        },
        recognised=False,
    ),
}

# The tasks that only predict.
ZERO_SHOT = replace(
    CASES["text-classification"],
    kind="zero-shot-classification",
    fields={"text": "body", "labels": ["cat", "ada", "rome"]},
    model=lambda: text_models.tiny(
        "bert",
        "AutoModelForSequenceClassification",
        text_models.word_pieces,
        tags=("contradiction", "neutral", "entailment"),
    ),
)
IMAGE_EMBEDDING = replace(
    CASES["image-classification"],
    kind="image-embedding",
    fields={"image": "photo"},
    model=lambda: pictures.tiny_image_model("convnext"),
)
STUDENT = replace(
    CASES["text-classification"],
    kind="probe-classification",
    fields={"text": "body"},
    model=lambda: student_folder(tiny_encoder(), ["text"]),
)
PREDICTING = {case.kind: case for case in (ZERO_SHOT, IMAGE_EMBEDDING, STUDENT)}
