import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import sparkloom as sl
from sparkloom_server.inference.loaded import engine_for
from tests.server.tasks.text.text_models import sentences, tiny, word_pieces

pytestmark = pytest.mark.skipif(
    "AVX" not in torch.backends.cpu.get_cpu_capability(), reason="other CPUs stay in fp32"
)


def sped_up(layer, *, int8):
    return engine_for(copy.deepcopy(layer), "int8" if int8 else "fp32")


def error_of(given, wanted):
    return ((given - wanted).norm() / wanted.norm()).item()


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("shape", [(5, 32), (2, 3, 32), (1, 0, 32)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_vocabularys_logits_are_those_of_plain_torch(shape, bias):
    layer, inputs = torch.nn.Linear(32, 20_000, bias), torch.randn(*shape, 2)[..., 0]
    torch.testing.assert_close(sped_up(layer, int8=False)(inputs), layer(inputs))


@pytest.mark.parametrize(
    "make",
    [lambda: torch.nn.Linear(256, 300), lambda: torch.nn.Linear(256, 300, False), lambda: Conv1D(300, 256)],
)
def test_int8_is_close_and_no_row_depends_on_its_neighbours(make):
    layer, inputs = make(), torch.randn(4, 3, 256)
    inputs[0] *= 1000
    inputs[1], inputs[2, 0] = 0, 3
    rounded = sped_up(layer, int8=True)
    outputs = rounded(inputs)
    assert all(0 < error_of(outputs[row], layer(inputs[row])) < 0.03 for row in (0, 2, 3))
    torch.testing.assert_close(outputs[1], layer(inputs[1]))
    torch.testing.assert_close(outputs[3:], rounded(inputs[3:]))
    assert rounded(inputs[:0]).shape == (0, 3, 300)


SATURATING = """
import torch
from sparkloom_server.inference.engines.int8 import quantize_linear_layers

torch.set_grad_enabled(False)
for width in (256, 257):
    layer = torch.nn.Linear(width, 256, bias=False)
    layer.weight.copy_(torch.rand(256, width) * torch.randn(256, 1).sign())
    layer.weight[:2] = torch.tensor([[1.0], [-1.0]])
    layer.weight[2, ::2], layer.weight[2, 1::2] = 1, 0.01
    inputs = torch.ones(40, width)
    inputs[:, 9] = 0
    expected = layer(inputs)
    quantize_linear_layers(layer)
    for rows in (1, 40):
        torch.testing.assert_close(layer(inputs[:rows]), expected[:rows], rtol=0.01, atol=0)
"""


def test_int8_does_not_saturate_on_the_largest_values_without_vnni():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", SATURATING], env=environment, check=True, timeout=300)


def test_inputs_on_one_side_of_zero_use_all_eight_bits():
    layer, inputs = torch.nn.Linear(256, 256, bias=False), torch.rand(50, 256)
    layer.weight.copy_(torch.eye(256))
    assert (sped_up(layer, int8=True)(inputs) - inputs).abs().max() < 0.51 / 254


def test_a_decoders_outliers_do_not_round_its_other_activations_away():
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300, **sizes))
    inputs = torch.randn(20, 256)
    inputs[:, 7], inputs[:, 70], model.lm_head.weight[:, [7, 70]] = 100, -100, 0
    plain = sped_up(model.lm_head, int8=True)(inputs)
    found, exact = sped_up(model, int8=True).module.lm_head(inputs), model.lm_head(inputs)
    assert error_of(found, exact) < 0.5 * error_of(plain, exact)


def test_int8_through_the_server_leaves_fp32_as_it_was(loom):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    model = loom.pretrained(tiny("bert", "AutoModelForSequenceClassification", word_pieces, **sizes).as_uri())
    texts = sentences(16)

    def logits(**options):
        return torch.tensor([answer["logits"] for answer in model.predict(texts, logits=True, **options)])

    exact, rounded = logits(), logits(precision="int8")
    assert 0 < error_of(rounded, exact) < 0.1
    torch.testing.assert_close(logits(precision="fp32"), exact)

    metrics = model.evaluate({"text": texts, "label": [model.labels[0]] * len(texts)}, precision="int8")
    assert metrics["loss"] == pytest.approx(-rounded.log_softmax(-1)[:, 0].mean().item(), rel=1e-4)
    with pytest.raises(sl.PlanError, match="precision cannot be 'int4'"):
        model.predict(texts, precision="int4")
