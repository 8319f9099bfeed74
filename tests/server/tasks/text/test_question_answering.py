import pyarrow as pa
import pytest
import torch

import sparkloom as sl
from sparkloom_server.evaluation.texts import answer_tally
from tests.server.tasks import by_hand
from tests.server.tasks.jobs import train
from tests.server.tasks.text.text_models import roberta_bytes, sentences, tiny, word_pieces
from tests.topics import tiny_encoder

FILLER = "the cat sat on the mat. "


def reader(model_type="bert"):
    return tiny(
        model_type, "AutoModelForQuestionAnswering", word_pieces if model_type == "bert" else roberta_bytes
    )


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
@torch.no_grad()
def test_the_answer_is_the_best_span_of_the_models_logits(model_type):
    task, model = by_hand.as_pretrained(sl.QuestionAnswering(max_answer_length=3), reader(model_type))
    contexts = [text.replace(" ", ",") for text in sentences(6)]
    found = by_hand.predict(task, model, pa.table({"question": ["ada"] * 6, "context": contexts}))
    for context, answer in zip(contexts, found, strict=True):
        inputs = task.tokenizer("ada", context, return_tensors="pt")
        output, own = model(**inputs), [n for n, part in enumerate(inputs.sequence_ids()) if part == 1]
        spans = [(a, b) for a in own for b in own if a <= b < a + 3]
        a, b = max(spans, key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]])
        start, end = inputs.token_to_chars(a).start, inputs.token_to_chars(b).end
        assert (answer["text"], answer["start"], answer["end"]) == (context[start:end], start, end)


def test_the_stated_start_chooses_among_repeats_and_an_absent_answer_is_counted():
    context = "rome and ada in rome"
    rows = pa.table(
        {
            "question": ["bob"] * 3,
            "context": [context] * 3,
            "answer": ["rome", "rome", "dog"],
            "at": [0, 16, 0],
        }
    )
    encoded = by_hand.encode(
        by_hand.for_training(sl.QuestionAnswering(answer_start="at"), reader(), rows), rows
    )
    assert encoded.examples["labels"].to_pylist() == [[3, 3], [7, 7]]
    assert encoded.counts["unfound_answers"] == 1


def test_a_tuned_model_finds_an_answer_in_any_window_or_says_there_is_none(loom):
    rows = [
        {"question": "in", "context": f"{before} {answer or ''} {after}", "answer": answer}
        for n, (before, after) in enumerate(
            zip(sentences(96, longest=20), sentences(96, seed=1), strict=True)
        )
        for answer in [None if n % 3 == 0 else "z"]
    ]
    task = sl.QuestionAnswering(max_length=20, stride=4)
    job, model = train(loom, tiny_encoder(), rows, task=task, epochs=8, batch_size=8, learning_rate=5e-3)
    assert not job.info()["counts"].get("skipped_rows")
    contexts = [f"{FILLER * before}\n Z  {FILLER * 9}".replace("cat", "cät") for before in (0, 2, 7, 300)]
    *found, none = model.predict([("in", context) for context in [*contexts, FILLER * 9]])
    assert [(row["text"], row["start"]) for row in found] == [("Z", each.index("Z")) for each in contexts]
    assert (none["text"], none["start"]) == ("", None)
    metrics = model.evaluate(rows)
    assert metrics["exact_match"] > 0.95
    assert not metrics.counts.get("skipped_rows")


def test_metrics_are_squads():
    tally = answer_tally(["The Cat!", "red fox", "", "dog"], [["cat"], ["dog", "a red hen sat"], [], []])
    assert tally == {"rows": 4, "exact_match": 2, "f1": pytest.approx(1 + 0.4 + 1)}


def test_a_stride_that_fills_the_window_is_refused():
    loaded = by_hand.as_pretrained(sl.QuestionAnswering(max_length=16, stride=13), reader())
    with pytest.raises(sl.PlanError, match="leaves no room"):
        by_hand.predict(*loaded, pa.table({"question": ["in"], "context": ["rome"]}))
