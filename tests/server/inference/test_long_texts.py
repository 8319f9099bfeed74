"""A text that is cut is counted, and `max_length` reads more of it."""

import warnings

import pytest
import torch
import transformers

import sparkloom as sl
from tests.comparing import near
from tests.server.tasks.jobs import train
from tests.server.tasks.text import text_models
from tests.topics import tiny_encoder, topic_rows

LONG = " ".join(text_models.sentences(8))


@pytest.fixture(scope="module")
def short_sighted(loom):
    return train(loom, tiny_encoder(), topic_rows(12), task=sl.TextClassification(max_length=10))[1]


def test_a_call_says_how_many_rows_it_cut(loom, short_sighted):
    embedder = loom.pretrained(text_models.encoder().as_uri())
    for model in (short_sighted, embedder):
        with pytest.warns(sl.PredictionWarning, match="2 of 4 row.* cut") as caught:
            assert model.predict(["cat", "cat " * 6000, None, "dog " * 500_000])[2] is None
        assert [each.filename for each in caught if each.category is sl.PredictionWarning] == [__file__]
    with warnings.catch_warnings(action="error", category=sl.PredictionWarning):
        short_sighted.predict(["cat", None])


def test_a_call_says_how_many_rows_failed(short_sighted):
    with pytest.warns(sl.PredictionWarning, match="1 of 2 row.* failed. For example: .* is empty"):
        assert short_sighted.forward(input_ids=[[], [2, 3]])[0] is None


@pytest.mark.filterwarnings("ignore:.*cut")
@pytest.mark.parametrize("length", [5, 64])
def test_max_length_at_inference(short_sighted, tmp_path, length):
    folder = short_sighted.download(tmp_path, progress=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(LONG, truncation=True, max_length=length, return_tensors="pt")
    [logits] = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    [found] = short_sighted.predict([LONG], max_length=length, logits=True, details=True)
    assert (found["logits"], found["truncated"]) == (near(logits.tolist(), 1e-5), length == 5)
    metrics = short_sighted.evaluate([{"text": LONG, "label": short_sighted.labels[0]}], max_length=length)
    assert metrics["loss"] == near(-torch.log_softmax(logits, 0)[0].item(), 1e-5)
    assert metrics.counts.get("truncated_rows", 0) == (length == 5)


def test_a_length_that_the_model_cannot_take_is_refused(short_sighted):
    with pytest.raises(sl.PlanError, match="at most 64 tokens"):
        short_sighted.predict([LONG], max_length=65)


@pytest.mark.filterwarnings("ignore:.*cut")
def test_seq2seq_has_an_option_of_its_own(loom):
    folder = text_models.encoder_decoder().as_uri()
    whole, short = (loom.pretrained(folder, task=sl.Seq2Seq(max_length=length)) for length in (64, 4))
    options = {"choices": ["cat", "dog"], "all_scores": True}
    assert short.generate([LONG], max_input_length=64, **options) == near(whole.generate([LONG], **options))
    assert short.generate([LONG], **options) != near(whole.generate([LONG], **options))
    rows = [{"text": LONG, "label": whole.generate([LONG], max_new_tokens=8)[0]["text"]}]
    writing = {"generate": True, "max_new_tokens": 8}
    expected = near(dict(whole.evaluate(rows, **writing)))
    assert short.evaluate(rows, max_input_length=64, **writing) == expected
    assert short.evaluate(rows, **writing) != expected
