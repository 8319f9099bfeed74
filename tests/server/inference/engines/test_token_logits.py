from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional

from sparkloom_server.inference.engines import token_logits
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.batching import IGNORED
from tests.server.tasks.text.text_models import causal, encoder_decoder, masked

MODELS = {
    "plain": lambda: causal("llama"),
    "tied": causal,
    "capped": lambda: causal("gemma2", final_logit_softcapping=2.0, sliding_window=16),
    "scaled": lambda: causal("cohere", logit_scale=0.5),
    "divided": lambda: causal("granite", logits_scaling=3.0),
    "with a bias": lambda: encoder_decoder("bart"),
    "masked": masked,
}


def loaded(folder):
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder)
    getattr(model, "final_logits_bias", torch.empty(0)).normal_()
    return model


def widest_head_call(model, monkeypatch):
    """Checks the loss and its gradient against the model's own logits, and gives the most tokens at once."""
    monkeypatch.setattr(token_logits, "_MOST_LOGITS", 0)
    monkeypatch.setattr(token_logits, "_LOGITS_IN_A_PART", 0)
    torch.manual_seed(0)
    ids, targets = torch.randint(5, 50, (2, 5, 40))
    targets[:, :7] = IGNORED
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    score = partial(functional.cross_entropy, reduction="sum")
    expected = score(model(**inputs).logits.flatten(0, 1), targets.flatten())
    expected_gradients = torch.autograd.grad(expected, model.parameters(), allow_unused=True)

    tokens = []
    model.get_output_embeddings().register_forward_hook(lambda *call: tokens.append(call[2][..., 0].numel()))
    loss = TorchEngine(model).sum_over_tokens(inputs, targets, score)
    gradients = torch.autograd.grad(loss, model.parameters(), allow_unused=True)
    torch.testing.assert_close((loss, gradients), (expected, expected_gradients), atol=1e-3, rtol=1e-4)
    return max(tokens)


@pytest.mark.parametrize("kind", MODELS)
def test_many_tokens_go_through_the_head_in_parts(kind, monkeypatch):
    assert widest_head_call(loaded(MODELS[kind]()), monkeypatch) == 64


def test_a_known_model_makes_one_pass_over_a_few_tokens():
    model, passes = loaded(causal("llama")), []
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": torch.ones(1, 3).long()}
    expected = model(**inputs).logits[0, 1:]
    model.register_forward_hook(lambda *_: passes.append(1))
    total = TorchEngine(model).sum_over_tokens(inputs, torch.tensor([[IGNORED, 7, 8]]), lambda x, _: x.sum(0))
    torch.testing.assert_close(total, expected.sum(0))
    assert len(passes) == 1


def test_a_model_that_does_something_unknown_to_its_logits_keeps_doing_it(monkeypatch):
    model = loaded(causal("llama"))
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.clamp(max=0.5)))
    assert widest_head_call(model, monkeypatch) == 5 * 33
