import pyarrow as pa
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities

from sparkloom import TokenClassification
from sparkloom_protos.errors import DataError, PlanError
from sparkloom_server.evaluation.entities import find_entities
from sparkloom_server.tasks.text.windows import windows
from tests.server.tasks.by_hand import (
    as_pretrained,
    encode,
    evaluate,
    fit,
    for_training,
    loss_of,
    predict,
    weight_of,
)
from tests.server.tasks.text.text_models import TAGS, sentences, tagger

TAG_OF = {"ada": "B-PER", "bob": "I-PER", "paris": "B-LOC", "rome": "I-LOC"}


def tagged(count, **options):
    words = [text.split() for text in sentences(count, **options)]
    return pa.table({"text": words, "label": [[TAG_OF.get(word, "O") for word in row] for row in words]})


def labels_of(options, folder=None, **columns):
    rows = pa.table(columns)
    task = for_training(options, folder or tagger(), rows)
    return task, encode(task, rows).examples["labels"].to_pylist()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["O", "B", "I", *(f"{p}-{kind}" for p in "BIES" for kind in ("X", "a-b"))])))
def test_entities_are_those_of_seqeval(tags):
    assert [(label, start, end - 1) for label, start, end in find_entities(tags)] == get_entities(tags)


def test_bilou_and_plain_tags_make_entities():
    assert find_entities(["B-X", "L-X", "U-X", "O", "NN", "NN", "IN"]) == [
        ("X", 0, 2),
        ("X", 2, 3),
        ("NN", 4, 6),
        ("IN", 6, 7),
    ]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 200), st.integers(1, 40), st.integers(0, 39))
def test_each_token_has_one_window_with_context_on_both_sides(length, size, overlap):
    overlap %= size
    found = windows(length, size, overlap)
    assert [token for w in found for token in range(w.own_start, w.own_end)] == list(range(length))
    for window in found:
        assert window.end - window.start == min(size, length)
        assert window.start == 0 or window.own_start - window.start >= overlap // 2
        assert window.end == length or window.end - window.own_end >= overlap // 2


@pytest.mark.parametrize("text", [["ada", "cats", "\u200b", "in"], " ada  cats \u200b\nin"])
def test_a_tag_goes_to_its_words_first_token(text):
    task, labels = labels_of(TokenClassification(), text=[text], label=[["B-PER", "B-LOC", "B-PER", "O"]])
    assert task.tags.values == ["B-LOC", "B-PER", "O"]
    # [CLS] ada cat ##s in [SEP]
    assert labels == [[-100, 1, 0, -100, 2, -100]]


def test_words_keep_their_spaces_with_a_byte_level_tokenizer():
    rows = pa.table({"text": [["ab", "c"]], "label": [["B-X", "O"]]})
    task = for_training(TokenClassification(), tagger("roberta"), rows)
    (example,) = encode(task, rows).examples.to_pylist()
    assert example["input_ids"] == task.tokenizer("ab c")["input_ids"]
    assert example["labels"] == [-100, 0, -100, 1, -100, -100]


def test_aligned_ids_are_taken_as_given_even_when_padded():
    given_ids = [-100, 7, 3, -100, -100]
    task, labels = labels_of(TokenClassification(aligned=True), text=["ada cats"], label=[[*given_ids, -100]])
    assert task.tags.values == [3, 7]
    assert labels == [[-100, 1, 0, -100, -100]]


@pytest.mark.parametrize(
    ("options", "label", "message"),
    [
        ({}, [0, 1, 0], "2 words but 3 tags"),
        ({}, "O O", "must be an array"),
        ({"aligned": True}, [0, 1], "5 tokens, special ones included, but 2"),
        ({"aligned": True}, ["O", "B-X"], "arrays of integers"),
        ({"label_names": ["O", "B-X"]}, [0, 2], "tag 2, which label_names does not cover"),
    ],
)
def test_tags_that_do_not_fit_are_refused(options, label, message):
    with pytest.raises(DataError, match=message):
        labels_of(TokenClassification(**options), text=["ada cats"], label=[label])


def test_a_stride_must_leave_room_to_advance():
    with pytest.raises(PlanError, match="stride must be below the 6"):
        labels_of(TokenClassification(max_length=8, stride=6), text=["ada cats"], label=[["O", "B-X"]])


def test_entities_equal_the_pipelines():
    texts = [f"{text}s, zebra." for text in sentences(12)]
    pipeline = transformers.pipeline("token-classification", str(tagger()), aggregation_strategy="first")
    answers = predict(*as_pretrained(TokenClassification(), tagger()), pa.table({"text": texts}))
    for text, answer in zip(texts, answers, strict=True):
        assert [(e["label"], e["start"], e["end"], e["score"]) for e in answer["entities"]] == [
            (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-5))
            for e in pipeline(text)
        ]
        assert all(e["text"] == text[e["start"] : e["end"]] for e in answer["entities"])
        assert answer["words"][-3:] == [",", "zebra", "."]
    assert any(answer["entities"] for answer in answers)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
@pytest.mark.parametrize("texts", [["", " \n", "ada"], [[], [""], ["ada", None]]])
def test_rows_without_words_have_no_entities(model_type, texts):
    answers = predict(*as_pretrained(TokenClassification(), tagger(model_type)), pa.table({"text": texts}))
    assert answers[0] == {"entities": [], "words": [], "tags": []}
    assert answers[1]["entities"] == []
    assert all(len(answer["tags"]) == len(answer["words"]) for answer in answers)


@pytest.mark.parametrize("max_length", [None, 8])
def test_metrics_equal_seqevals_in_any_batches(max_length):
    rows = tagged(40, longest=20)
    task, model = as_pretrained(TokenClassification(max_length=max_length), tagger())
    truth, guesses = rows["label"].to_pylist(), [answer["tags"] for answer in predict(task, model, rows)]
    metrics = evaluate(task, model, rows)
    assert metrics["f1"] > 0
    for name in ("f1", "precision", "recall", "accuracy"):
        assert metrics[name] == pytest.approx(getattr(seqeval, f"{name}_score")(truth, guesses))
    assert evaluate(task, model, rows, batch_size=1) == pytest.approx(metrics, rel=1e-5)


def test_the_loss_is_the_models_own():
    task, model = as_pretrained(TokenClassification(), tagger())
    batch = task.collate(encode(task, tagged(6)).examples, training=True)
    torch.testing.assert_close(loss_of(task, model, batch) / weight_of(task, batch), model(**batch).loss)


def test_it_learns_integer_tags_and_reads_a_text_of_100_000_characters():
    rows = tagged(64, longest=30)
    numbers = [[TAGS.index(tag) for tag in row] for row in rows["label"].to_pylist()]
    rows = rows.set_column(1, "label", pa.array(numbers))
    task = for_training(TokenClassification(label_names=TAGS, max_length=16), tagger(), rows)
    encoded = encode(task, rows)
    assert encoded.counts["windowed_rows"] == sum(len(row) > 14 for row in numbers)
    assert weight_of(task, task.collate(encoded.examples, training=True)) == sum(map(len, numbers))
    model = task.load_model(for_training=True)
    fit(task, model, rows, steps=60, lr=5e-3)
    assert model.config.id2label == dict(enumerate(TAGS))

    text = "ada bob lives in paris . " * 4000
    (answer,) = predict(task, model, pa.table({"text": [text]}))
    assert answer["tags"] == [1, 2, 0, 0, 3, 0] * 4000
    assert [entity["text"] for entity in answer["entities"]] == ["ada bob", "paris"] * 4000
