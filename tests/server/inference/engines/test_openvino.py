import sys

import pytest
import torch
import transformers

from sparkloom_server.inference.engines.openvino_engine import MODEL_TYPES
from sparkloom_server.inference.loaded import engine_for
from tests.server.tasks.text.text_models import of_any_kind

CLASSIFIER = "AutoModelForSequenceClassification"


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setenv("SPARKLOOM_OPENVINO_AFTER_SECONDS", "0")


def opened(model_type, auto_class, dtype=torch.float32):
    return getattr(transformers, auto_class).from_pretrained(of_any_kind(model_type, auto_class), dtype=dtype)


def choices(caplog):
    return [each.message for each in caplog.records if each.name.startswith("sparkloom")]


def batches(*, with_types=False):
    generator = torch.Generator().manual_seed(0)
    for lengths in ([9, 4, 7], [1], [60, 60], [33, 2, 30, 31, 8]):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(5, 20, mask.shape, generator=generator).masked_fill(mask == 0, 1)
        yield {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": ids % 2} if with_types else {})


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_classifier_gives_torchs_logits(model_type, caplog):
    model, engine = opened(model_type, CLASSIFIER), engine_for(opened(model_type, CLASSIFIER), "fp32")
    with torch.inference_mode():
        for batch in batches(with_types=model_type == "bert"):
            torch.testing.assert_close(
                engine.sequence_logits(batch), model(**batch).logits, rtol=0, atol=1e-4
            )
    assert choices(caplog) == [f"OpenVINO now runs this {type(model).__name__}."]
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.parametrize(
    ("auto_class", "dtype"),
    [
        ("AutoModel", torch.float32),
        ("AutoModelForQuestionAnswering", torch.float32),
        ("AutoModel", torch.bfloat16),
    ],
)
def test_every_part_of_an_output_is_torchs(auto_class, dtype, caplog):
    model, engine = (
        opened("bert", auto_class, dtype).float(),
        engine_for(opened("bert", auto_class, dtype), "auto"),
    )
    with torch.inference_mode():
        for batch in batches():
            limit = 1e-4 if dtype == torch.float32 else 0.2
            torch.testing.assert_close(dict(engine(**batch)), dict(model(**batch)), rtol=0, atol=limit)
    assert choices(caplog) == [f"OpenVINO now runs this {type(model).__name__}."]


def wide_enough_for_int8(dtype=torch.float32, model_type="bert", layers=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_hidden_layers": layers, "num_attention_heads": 4}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 512
    config = transformers.AutoConfig.for_model(model_type, vocab_size=20, initializer_range=0.05, **sizes)
    return transformers.AutoModel.from_config(config).to(dtype).eval()


def states(model):
    with torch.inference_mode():
        return torch.cat([model(**each)[0][each["attention_mask"] == 1] for each in batches()])


with_avx512 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="on other CPUs torch runs int8"
)


@with_avx512
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_starts_in_openvino_and_rounds_as_it_does_in_torch(dtype, caplog, monkeypatch):
    monkeypatch.delenv("SPARKLOOM_OPENVINO_AFTER_SECONDS")
    in_openvino = states(engine_for(wide_enough_for_int8(dtype), "int8"))
    monkeypatch.setenv("SPARKLOOM_OPENVINO_AFTER_SECONDS", "inf")
    in_torch = states(engine_for(wide_enough_for_int8(dtype), "int8"))
    assert choices(caplog) == ["OpenVINO now runs this BertModel."]
    error_of_int8 = (in_torch - states(wide_enough_for_int8(dtype).float())).abs().mean()
    assert (in_openvino - in_torch).abs().mean() < 0.2 * error_of_int8


def test_int8_stays_in_torch_with_avx2_alone(caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    states(engine_for(wide_enough_for_int8(), "int8"))
    assert not choices(caplog)


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="other CPUs stay in fp32")
@pytest.mark.parametrize(
    ("model_type", "seconds"),
    [
        *(pytest.param(each, "0", marks=with_avx512) for each in ("distilbert", "mpnet")),
        *((each, "inf") for each in ("bert", "deberta-v2", "llama")),
    ],
)
def test_a_row_in_int8_is_the_same_alone_as_in_any_batch(model_type, seconds, caplog, monkeypatch):
    monkeypatch.setenv("SPARKLOOM_OPENVINO_AFTER_SECONDS", seconds)
    engine = engine_for(wide_enough_for_int8(model_type=model_type, layers=3), "int8")
    lengths = [2, 9, 9, *range(17, 130, 7)]
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(5, 20, mask.shape).masked_fill(mask == 0, 1)
    with torch.inference_mode():
        together = engine(input_ids=ids, attention_mask=mask)[0]
        for row, length in enumerate(lengths):
            own = slice(row, row + 1), slice(length)
            assert engine(input_ids=ids[own], attention_mask=mask[own])[0].equal(together[own])
        exact = wide_enough_for_int8(model_type=model_type, layers=3)(input_ids=ids, attention_mask=mask)[0]
    assert 0 < (together - exact)[mask == 1].norm() / exact[mask == 1].norm() < 0.1
    assert ["now runs" in each for each in choices(caplog)] == [True] * (seconds == "0")


@with_avx512
def test_torch_keeps_its_int8_kernels_after_a_failed_conversion(caplog, monkeypatch):
    engine = engine_for(wide_enough_for_int8(), "int8")
    monkeypatch.setenv("SPARKLOOM_OPENVINO_AFTER_SECONDS", "inf")
    expected = states(engine_for(wide_enough_for_int8(), "int8"))
    engine.module.pooler.register_forward_hook(lambda _, __, output: output if len(output) == 3 else -output)
    assert states(engine).equal(expected)
    [message] = choices(caplog)
    assert "other outputs" in message


def with_a_branch():
    """A trace would keep only the way that its example took."""
    model = opened("bert", CLASSIFIER)
    model.classifier.register_forward_hook(lambda _, __, output: output if len(output) == 3 else -output)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [(lambda: opened("convbert", CLASSIFIER), "only for these encoders"), (with_a_branch, "other outputs")],
)
def test_torch_goes_on_with_what_openvino_cannot_run(make, reason, caplog, monkeypatch):
    engine = engine_for(make(), "fp32")
    monkeypatch.setenv("SPARKLOOM_OPENVINO_AFTER_SECONDS", "inf")
    in_torch = engine_for(make(), "fp32")
    with torch.inference_mode():
        assert all(engine.sequence_logits(each).equal(in_torch.sequence_logits(each)) for each in batches())
    [message] = choices(caplog)
    assert "torch goes on" in message and reason in message
