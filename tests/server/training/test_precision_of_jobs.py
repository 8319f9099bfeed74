"""Models in 16 bits and quantized bases, from training to a download."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import sparkloom as sl
from sparkloom_server.executor.device import has_instructions_for
from tests.comparing import near
from tests.server.tasks.jobs import PLAIN_SGD, changed_weights, train, weights_in
from tests.server.tasks.text.text_models import causal, encoder, in_16_bits, sentences

TEXTS = [{"text": text} for text in sentences(16)]
TASK = sl.CausalLM(text="text")
IDS = [[5, 9, 40, 7, 100, 3]]


def types_in(folder):
    return {weight.dtype for weight in weights_in(folder).values()}


def plain_logits(folder, dtype):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return model(torch.tensor(IDS)).logits.float()


@pytest.mark.parametrize(
    ("stored", "precision", "computed"),
    [
        (torch.float32, None, torch.float32),
        (torch.float32, "bf16", torch.bfloat16),
        (torch.bfloat16, None, torch.bfloat16),
        (torch.bfloat16, "fp32", torch.float32),
        (torch.float16, "auto", torch.float16),
    ],
)
def test_a_model_runs_in_its_stored_type_unless_another_is_asked_for(loom, stored, precision, computed):
    folder = in_16_bits(causal("llama"), stored)
    logits = torch.tensor(loom.pretrained(folder.as_uri()).forward(input_ids=IDS, precision=precision))
    distances = {
        dtype: (logits - plain_logits(folder, dtype)).norm()
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    }
    assert logits.equal(logits.to(computed).float())
    assert logits.equal(logits.bfloat16().float()) == (computed == torch.bfloat16)
    assert (
        distances[computed] < {torch.float32: 1e-5, torch.float16: 5e-3}.get(computed, 3e-2) * logits.norm()
    )


def test_a_16_bit_model_generates_and_is_evaluated_in_every_precision(loom):
    model = loom.pretrained(in_16_bits(causal("llama", hidden_size=256, intermediate_size=256)).as_uri())
    losses = [model.evaluate(TEXTS, precision=each)["loss"] for each in ("fp32", "auto", "bf16", "int8")]
    assert losses[1] == losses[2]
    assert len(set(losses)) == 3
    assert losses == near([losses[0]] * 4, 0.05)
    for precision in ("auto", "int8"):
        assert all(model.generate(["the cat", "a dog"], max_new_tokens=4, precision=precision))


@pytest.mark.parametrize(
    ("stored", "precision"),
    [
        *((torch.bfloat16, each) for each in (None, "fp32", "bf16")),
        *((each, "bf16") for each in (torch.float16, torch.float32)),
    ],
)
def test_training_follows_fp32_and_a_large_change_is_downloaded_in_the_type_of_its_base(
    loom, tmp_path, stored, precision
):
    base = in_16_bits(causal("llama"), stored)
    options = {"task": TASK, "batch_size": 4, "max_steps": 4, "freeze": "*.mlp.*", **PLAIN_SGD}
    exact, _ = train(loom, in_16_bits(base, torch.float32), TEXTS, **options)
    job, model = train(loom, base, TEXTS, precision=precision, **options)
    folder = model.download(tmp_path / "model", progress=False)

    loss, expected = job.history()[-1]["loss"], exact.history()[-1]["loss"]
    # A small model is widened where bf16 would only be imitated.
    wide = precision == "fp32" or not (precision or has_instructions_for(torch.device("cpu"), torch.bfloat16))
    assert loss == pytest.approx(expected, rel=1e-6 if wide else 1e-2)
    assert (loss == expected) == wide
    assert types_in(folder) == {stored}
    assert transformers.AutoConfig.from_pretrained(folder).dtype == stored
    changed = changed_weights(weights_in(base), weights_in(folder))
    assert changed == {name for name in weights_in(base) if ".mlp." not in name}


def test_steps_too_small_for_16_bits_add_up(loom, tmp_path):
    """A norm's weights are 1, where bf16 has steps of 2**-8, and Adam moves them by at most its rate."""
    base = in_16_bits(causal("llama"))
    options = {"optimizer": sl.AdamW(lr=5e-4), "lr_scheduler_type": "constant", "batch_size": 16}
    _, model = train(loom, base, TEXTS, task=TASK, epochs=20, **options)
    assert (weights_in(model.download(tmp_path / "model", progress=False))["model.norm.weight"] != 1).any()


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_lora_on_a_frozen_base_exchanges_the_adapter_and_merges_into_16_bits(
    loom, tmp_path, model_type, precision
):
    base = in_16_bits(causal(model_type))
    options = {"optimizer": sl.AdamW(lr=2e-2), "epochs": 6, "batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {
        "workers": 2,
        "strategy": sl.FedAvg(sync_every="epoch"),
        "gradient_checkpointing": True,
        "validation": TEXTS,
    }
    job, model = train(loom, base, TEXTS, task=TASK, lora=sl.LoRA(), precision=precision, **options)
    first, *_, last = job.history()
    assert last["metrics"]["loss"] < 0.95 * first["metrics"]["loss"]
    assert model.evaluate(TEXTS)["loss"] == pytest.approx(last["metrics"]["loss"], rel=0.05)

    adapter = load_file(model.download(tmp_path / "adapter", adapter=True) / "adapter_model.safetensors")
    assert last["bytes_exchanged"] == sum(each.nbytes for each in adapter.values())
    merged = model.download(tmp_path / "merged", progress=False)
    assert types_in(merged) == {torch.bfloat16}
    assert len(changed_weights(weights_in(base), weights_in(merged))) == len(adapter) // 2
    served = torch.tensor(model.forward(input_ids=IDS))
    assert (served - plain_logits(merged, "auto")).norm() < 3e-2 * served.norm()


def test_a_regression_is_published_in_fp32(loom, tmp_path):
    rows = [{**row, "label": 350_000.0 + number} for number, row in enumerate(TEXTS)]
    _, model = train(loom, in_16_bits(encoder()), rows, task=sl.TextClassification())
    assert types_in(model.download(tmp_path / "model", progress=False)) == {torch.float32}
    assert model.evaluate(rows)["mae"] < 20


def test_micro_batches_give_the_gradient_of_the_whole_batch(loom, tmp_path):
    def trained(name, **options):
        _, model = train(loom, causal("llama"), TEXTS, task=TASK, batch_size=7, **PLAIN_SGD, **options)
        return weights_in(model.download(tmp_path / name, progress=False))

    whole, split = trained("whole"), trained("split", micro_batch_tokens=70)
    assert changed_weights(whole, split)
    torch.testing.assert_close(split, whole)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "int4"}, "Add lora="),
        ({"precision": "fp16"}, "bf16"),
        ({"precision": "fp32", "bf16": True}, "contradict"),
    ],
)
def test_a_precision_that_cannot_work_is_refused(loom, options, cause):
    with pytest.raises(sl.PlanError, match=cause):
        loom.train(causal("llama").as_uri(), TEXTS, task=TASK, **options)
