"""oneDNN's products give the outputs and the gradients of torch's own, on any CPU that has them."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from benchmarks.bare_job import BareJob
from sparkloom_server.models import products
from sparkloom_server.torch_versions import find
from tests.topics import tiny_encoder, topic_rows

pytestmark = pytest.mark.skipif(find("onednn_linear") is None, reason="This torch has no oneDNN.")


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_FEWEST_WEIGHTS", 0)


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the left factors that oneDNN has multiplied."""
    shapes, kernel = [], find("onednn_linear")

    def counted(left, weight, *rest):
        # Any other would get oneDNN's slow reference kernel.
        assert weight.is_contiguous() or weight.T.is_contiguous()
        shapes.append(left.shape)
        return kernel(left, weight, *rest)

    monkeypatch.setattr(products, "find", lambda _: counted)
    return shapes


def plain_and_fast():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(24, 40), torch.nn.ReLU(inplace=True), Conv1D(32, 40)]
    plain = torch.nn.Sequential(*layers, torch.nn.Linear(32, 20, bias=False).requires_grad_(False))
    products.speed_up_products(fast := copy.deepcopy(plain))
    return plain, fast


def gradients(model, loss, *more, **options):
    return torch.autograd.grad(loss, [*(p for p in model.parameters() if p.requires_grad), *more], **options)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("shape", [(3, 17, 24), (33, 24), (24,), (2, 0, 24)])
def test_outputs_and_gradients_are_those_of_torch(shape, recomputes):
    inputs = torch.randn(*shape, 2)[..., 0].requires_grad_()
    plain, fast = plain_and_fast()
    if not inputs.numel():
        # Conv1D itself cannot take no rows.
        plain, fast = plain[0], fast[0]
    expected, found = (
        plain(inputs),
        checkpoint(fast, inputs, use_reentrant=False) if recomputes else fast(inputs),
    )
    torch.testing.assert_close(
        (found, gradients(fast, found.sum(), inputs)), (expected, gradients(plain, expected.sum(), inputs))
    )


def test_no_product_is_made_for_a_gradient_that_nobody_needs(calls):
    plain_and_fast()[1](torch.randn(50, 3, 24)[:, 0]).sum().backward()
    assert len(calls) == 3 + 2 + 2


def test_a_gradient_has_a_gradient():
    inputs = torch.randn(50, 24, requires_grad=True)

    def of_penalty(model):
        first = gradients(model, model(inputs).square().sum(), inputs, create_graph=True)
        return gradients(model, sum(each.square().mean() for each in first))

    torch.testing.assert_close(*map(of_penalty, plain_and_fast()), rtol=1e-4, atol=1e-5)


def test_autocast_still_narrows():
    with torch.autocast("cpu", torch.bfloat16):
        assert plain_and_fast()[1](torch.randn(50, 24)).dtype == torch.bfloat16


def test_a_job_takes_the_same_steps(tmp_path, monkeypatch, calls):
    options = {"optimizer": {"sgd": {"lr": 0.1}}, "batch_size": 16, "max_steps": 3}
    job = BareJob(tmp_path, tiny_encoder(), topic_rows(48), **options)
    fast, again = (job.train(job.replica("cpu")).model.state.snapshot() for _ in range(2))
    assert calls
    assert fast.equal(again)
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    torch.testing.assert_close(fast, job.train(job.replica("cpu")).model.state.snapshot())
