import pyarrow as pa
import pytest
import torch

from sparkloom import Seq2Seq
from sparkloom_protos.v1.training_pb2 import ModelOptions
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
from tests.server.tasks.text.text_models import encoder_decoder, sentences


@pytest.mark.parametrize("model_type", ["t5", "bart", "mbart", "m2m_100"])
def test_a_batch_has_the_loss_of_its_pairs_alone(model_type):
    rows = pa.table({"text": sentences(9), "label": sentences(9, seed=1)})
    task, model = as_pretrained(Seq2Seq(prefix="go: "), encoder_decoder(model_type))
    pairs = [
        task.tokenizer("go: " + row["text"], text_target=row["label"], return_tensors="pt")
        for row in rows.to_pylist()
    ]
    tokens = sum(pair["labels"].numel() for pair in pairs)
    expected = sum(model(**pair).loss * pair["labels"].numel() for pair in pairs)
    batch = task.collate(encode(task, rows).examples, training=True)
    assert weight_of(task, batch) == tokens
    torch.testing.assert_close(loss_of(task, model, batch), expected, rtol=1e-5, atol=0)
    assert evaluate(task, model, rows, batch_size=2)["loss"] == pytest.approx(expected.item() / tokens, 1e-5)


def test_long_inputs_and_targets_are_cut_and_counted():
    task, _ = as_pretrained(Seq2Seq(max_length=5, max_target_length=3), encoder_decoder())
    long = "cat " * 25_000
    encoded = encode(task, pa.table({"text": [long, "cat", long, ""], "label": ["dog", long, long, ""]}))
    assert encoded.counts == {"truncated_rows": 3}
    assert encoded.examples["length"].to_pylist() == [5, 2, 5, 1]
    targets = task.tokenizer.decode(encoded.examples["labels"].to_pylist())
    assert targets == ["dog</s>", "cat cat</s>", "cat cat</s>", "</s>"]


def test_it_learns_to_write_its_targets():
    rows = pa.table({"text": ["cat", "the dog ran"] * 4, "label": ["ada lives in paris", "no"] * 4})
    scratch = ModelOptions(from_scratch=True)
    task = for_training(Seq2Seq(), encoder_decoder(), rows, scratch)
    model = task.load_model(for_training=True)
    fit(task, model, rows, steps=60, lr=1e-2)
    expected = [{"text": text, "finish_reason": "stop"} for text in ("ada lives in paris", "no")]
    assert predict(task, model, rows[:2]) == predict(task, model, rows[:2], num_beams=2) == expected
