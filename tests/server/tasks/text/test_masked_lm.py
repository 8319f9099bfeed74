import math

import pyarrow as pa
import pytest
import torch
import transformers

from sparkloom import MaskedLM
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
from tests.server.tasks.text.text_models import masked, roberta_bytes, sentences, tiny, word_pieces

ROWS = pa.table({"text": sentences(60, longest=12)})


def test_masks_follow_berts_recipe_and_the_global_seed():
    task, _ = as_pretrained(MaskedLM(), masked())
    examples = encode(task, pa.table({"text": ["the cat sat on " * 10, "ada"] * 400})).examples

    def masked_with(seed):
        torch.manual_seed(seed)
        return task.collate(examples, training=True)

    batch, plain = masked_with(0), task.model_inputs(examples)["input_ids"]
    chosen = batch["labels"] != -100
    assert chosen.sum(1).tolist() == [6, 1] * 400
    assert torch.equal(batch["labels"][chosen], plain[chosen])
    assert torch.equal(batch["input_ids"][~chosen], plain[~chosen])
    assert not set(plain[chosen].tolist()) & set(task.tokenizer.all_special_ids)
    assert (batch["input_ids"][chosen] == task.mask_id).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (batch["input_ids"] == plain)[chosen].float().mean() == pytest.approx(0.1, abs=0.03)
    assert torch.equal(masked_with(0)["input_ids"], batch["input_ids"])
    assert not torch.equal(masked_with(1)["labels"], batch["labels"])


# MobileBERT multiplies by its head's weights without calling it, so it takes the long way.
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "electra", "albert", "mobilebert"])
def test_loss_and_gradients_are_the_models_own(model_type):
    small = {"embedding_size": 16, "intra_bottleneck_size": 16} if model_type == "mobilebert" else {}
    task, model = as_pretrained(MaskedLM(), tiny(model_type, "AutoModelForMaskedLM", word_pieces, **small))
    batch = task.collate(encode(task, ROWS).examples, training=True)
    widths = []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: widths.append(logits.shape))
    ours = loss_of(task, model.train(), batch) / weight_of(task, batch)
    assert model_type == "mobilebert" or widths[-1][:2] == (1, weight_of(task, batch))
    assert model.training
    theirs, embeddings = model(**batch).loss, model.get_input_embeddings().weight
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, embeddings) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_packing_fills_blocks_and_loses_no_token():
    rows = pa.table({"text": [*sentences(20), "", "  ", "the cat " * 40]})
    task, _ = as_pretrained(MaskedLM(packing=True, max_length=16), masked())
    encoded = encode(task, rows)
    blocks = encoded.examples["input_ids"].to_pylist()
    assert {len(block) for block in blocks[:-1]} == {16}
    assert {(block[0], block[-1]) for block in blocks} == {(2, 3)}
    words = " ".join(task.tokenizer.decode(blocks, skip_special_tokens=True)).split()
    assert words == " ".join(rows["text"].to_pylist()).split()
    assert encoded.counts == {"skipped_rows": 2}


def test_without_packing_a_long_text_is_cut_and_counted():
    task, _ = as_pretrained(MaskedLM(), masked())
    encoded = encode(task, pa.table({"text": ["the cat " * 12_500, "ada", ""]}))
    assert encoded.examples["length"].to_pylist() == [64, 3]
    assert encoded.counts == {"skipped_rows": 1, "truncated_rows": 1}
    assert len(encode(task, pa.table({"text": [""]})).examples) == 0


@pytest.mark.parametrize("packing", [False, True])
def test_evaluation_depends_on_neither_order_nor_batches(packing):
    task, model = as_pretrained(MaskedLM(packing=packing, max_length=10), masked())
    metrics = evaluate(task, model, ROWS)
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))
    assert evaluate(task, model, ROWS[::-1], batch_size=1) == pytest.approx(metrics, rel=1e-5)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_fill_mask_equals_the_pipeline(model_type):
    pipeline = transformers.pipeline("fill-mask", str(masked(model_type)), top_k=3)
    rows = pa.table({"text": ["the [MASK] sat on the [MASK].", "no mask", ""]})
    filled, *others = predict(*as_pretrained(MaskedLM(), masked(model_type)), rows, top_k=3, token_ids=True)
    expected = pipeline(rows["text"][0].as_py().replace("[MASK]", pipeline.tokenizer.mask_token))
    for mask, guesses in zip(filled["masks"], expected, strict=True):
        assert [(c["token_id"], c["score"]) for c in mask["candidates"]] == [
            (guess["token"], pytest.approx(guess["score"], abs=1e-5)) for guess in guesses
        ]
    assert filled["text"] == "the {} sat on the {}.".format(*(mask["token"] for mask in filled["masks"]))
    assert others == [{"text": "no mask", "masks": []}, {"text": "", "masks": []}]


def test_it_learns_from_scratch_and_fills_a_mask_far_past_its_limit():
    rows = pa.table({"text": ["ada lives in paris"] * 64})
    scratch = ModelOptions(from_scratch=True, config_overrides='{"initializer_range": 0.02}')
    task = for_training(MaskedLM(mlm_probability=0.25), masked(), rows, scratch)
    model = task.load_model(for_training=True)
    fit(task, model, rows, steps=80, lr=5e-3)
    texts = ["ada lives in [MASK]", "the cat " * 200 + "[MASK]"]
    near, far = predict(task, model, pa.table({"text": texts}))
    assert near["text"] == "ada lives in paris"
    assert len(far["masks"]) == 1


def test_another_tokenizer_resizes_the_embeddings():
    options = ModelOptions(from_scratch=True, tokenizer={"hub": {"id": "another"}})
    task = for_training(MaskedLM(), masked(), ROWS, options)
    task.folder.tokenizer = roberta_bytes()
    model = task.load_model(for_training=True)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert model.config.pad_token_id == task.tokenizer.pad_token_id
    assert evaluate(task, model, ROWS)["loss"] > 0
    assert model(torch.tensor([[0, 260, 2]])).logits.shape[-1] == len(task.tokenizer) == 261
