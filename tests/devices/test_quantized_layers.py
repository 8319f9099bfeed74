"""bitsandbytes has other kernels for a GPU than for a CPU."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from sparkloom_server.models.quantized import QuantizedLinear

pytestmark = pytest.mark.gpu


def distance(ours, theirs):
    return ((ours.cpu().double() - theirs.double()).norm() / theirs.double().norm()).item()


@pytest.mark.parametrize(("bits", "error"), [(8, 0.02), (4, 0.11)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [("linear", 96, 50), ("transposed", 96, 50), pytest.param("linear", 2048, 1100, marks=pytest.mark.real)],
    ids=["linear", "transposed", "in two pieces"],
)
def test_a_quantized_layer_is_a_plain_one_with_rounded_weights(kind, inputs, outputs, dtype, bits, error):
    torch.manual_seed(0)
    transposed = kind == "transposed"
    plain = Conv1D(outputs, inputs) if transposed else torch.nn.Linear(inputs, outputs)
    plain.requires_grad_(False).to(dtype).weight.normal_()
    original = plain.weight.clone()
    layer = QuantizedLinear(plain, transposed, bits, torch.device("cuda")).cuda()
    assert 0 < distance(layer.weight, original) < error

    rows, pull = torch.randn(2, 5, inputs), torch.randn(2, 5, outputs)
    found = layer(given := rows.cuda().requires_grad_())
    [gradient] = torch.autograd.grad((found * pull.cuda()).sum(), given)
    matrix = (layer.weight if transposed else layer.weight.T).cpu().float()
    assert distance(found, rows @ matrix + layer.bias.cpu()) < 1e-2
    assert distance(gradient, pull @ matrix.T) < 1e-2
