"""Dropout with NumPy's masks computes what torch's does."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.bare_job import BareJob
from sparkloom_server.training.dropout import FastDropout, takes_fast_dropout
from tests.server.lacking import without
from tests.topics import tiny_encoder, topic_rows

PADDED_ON_THE_LEFT = (torch.arange(6) >= 2) & torch.ones(6, 6, dtype=torch.bool).tril()


def dropped(seed):
    torch.manual_seed(seed)
    return functional.dropout(torch.ones(301, 333).T, 0.1)


def test_dropout_follows_torchs_seed_and_its_rate():
    usual = dropped(0)
    with FastDropout():
        first, again, other = dropped(0), dropped(0), dropped(1)
        assert functional.dropout(usual, 0.1, training=False).equal(usual)
    assert first.equal(again) and not first.equal(other) and not first.equal(usual)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    assert dropped(0).equal(usual)


def test_another_thread_keeps_torchs_dropout():
    usual = dropped(0)
    with FastDropout(), ThreadPoolExecutor(1) as other:
        assert other.submit(dropped, 0).result().equal(usual)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 1.0},
        {"attn_mask": PADDED_ON_THE_LEFT},
        {"attn_mask": torch.arange(36.0).view(6, 6).sin()},
        {"enable_gqa": True},
    ],
)
def test_attention_is_torchs_with_some_weights_dropped(options, bf16):
    torch.manual_seed(0)
    heads = 2 if "enable_gqa" in options else 4
    query, key, value = (torch.randn(8, count, 6, 6, requires_grad=True) for count in (4, heads, heads))

    def attend(value, rate):
        with torch.autocast("cpu", enabled=bf16):
            output = functional.scaled_dot_product_attention(query, key, value, dropout_p=rate, **options)
        return output, *torch.autograd.grad(output.square().sum(), (query, key))

    # With these values, the output is the matrix of weights.
    identity = torch.eye(6).expand_as(value)
    with FastDropout():
        none_dropped, halved = attend(value, 1e-12), attend(identity, 0.5)[0]
    torch.testing.assert_close(none_dropped, attend(value, 1e-12))
    weights = attend(identity, 1e-12)[0]
    torch.testing.assert_close(halved, 2 * weights * (halved > 0))
    assert (halved > 0).sum() / (weights > 0).sum() == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_a_module_recomputes_itself_draws_the_same_masks(reentrant):
    layer, inputs = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3), torch.randn(5, 3, 8)

    def gradient(run):
        torch.manual_seed(0)
        with FastDropout():
            run(given := inputs.clone().requires_grad_()).sin().sum().backward()
        return given.grad

    assert gradient(layer).equal(gradient(partial(checkpoint, layer, use_reentrant=reentrant)))


@pytest.mark.parametrize("lacking", [(), ("redispatch",)])
def test_a_job_takes_the_same_step_with_gradient_checkpointing(tmp_path, lacking):
    def weights(name, **options):
        model = tiny_encoder(hidden_dropout_prob=0.1)
        job = BareJob(
            tmp_path / name, model, topic_rows(8), max_steps=2, optimizer={"sgd": {"lr": 0.1}}, **options
        )
        replica = job.replica("cpu")
        # Of a known model, only the job without checkpointing would skip most of the last layer.
        replica.model.module.config.model_type = "whole"
        return job.train(replica).model.state.snapshot()

    with without(*lacking):
        torch.testing.assert_close(weights("a", gradient_checkpointing=True), weights("b"), rtol=0, atol=1e-6)


def test_a_model_without_dropout_is_told_from_one_that_holds_only_a_rate():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    for rate in (0.0, 0.1):
        config = transformers.LlamaConfig(num_hidden_layers=1, attention_dropout=rate, **sizes)
        assert takes_fast_dropout(transformers.LlamaModel(config)) == bool(rate)
        assert takes_fast_dropout(torch.nn.Dropout(rate)) == bool(rate)
