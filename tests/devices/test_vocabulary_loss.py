"""The loss over a large vocabulary: the tokens that pass the head at once, and the casts of its weight."""

from functools import partial

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from sparkloom_server.evaluation.tokens import token_sums, token_tally
from sparkloom_server.executor.device import configure_gpu
from sparkloom_server.inference.engines import token_logits
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.batching import IGNORED
from tests.devices.counting import counting
from tests.server.tasks.text.text_models import causal

pytestmark = pytest.mark.gpu

SCORE = partial(functional.cross_entropy, reduction="sum")


class Casts(TorchDispatchMode):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16:
            self.count += args[0].shape == self.shape
        # The simulator has seen the call that led here.
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


def prepared(vocabulary, rows, *, mixed=False, **settings):
    """An engine that has probed its model, and a batch of that many rows of 64 tokens."""
    configure_gpu()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        causal("llama", vocab_size=vocabulary, **settings)
    )
    ids, targets = torch.randint(vocabulary, (2, rows, 64), generator=torch.Generator().manual_seed(0)).cuda()
    inputs, engine = (
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        TorchEngine(model.cuda(), mixed=mixed),
    )
    engine.sum_over_tokens({name: each[:1, :4] for name, each in inputs.items()}, targets[:1, :4], SCORE)
    return engine, inputs, targets


def tokens_through_head(engine):
    tokens = []
    engine.module.lm_head.register_forward_hook(lambda *call: tokens.append(call[2][..., 0].numel()))
    return tokens


def with_room_for(monkeypatch, logits):
    monkeypatch.setattr(token_logits, "most_logits", lambda _: logits)


def test_a_gpu_takes_at_once_what_a_cpu_takes_in_parts():
    engine, inputs, targets = prepared(20_000, 16)
    assert targets.numel() * 20_000 > token_logits.most_logits(0)
    tokens = tokens_through_head(engine)
    with torch.no_grad():
        engine.sum_over_tokens(inputs, targets, SCORE)
    assert tokens == [1024]


@pytest.mark.parametrize("head", ["plain", "tied", "saved beside an adapter"])
def test_parts_fill_the_room_and_share_one_cast_of_the_head(monkeypatch, head):
    engine, inputs, targets = prepared(1000, 16, mixed=True, tie_word_embeddings=head == "tied")
    targets[:, :4], model = IGNORED, engine.module
    if head == "saved beside an adapter":
        lora = peft.LoraConfig(
            target_modules=["v_proj"], modules_to_save=["lm_head"], init_lora_weights=False
        )
        peft.inject_adapter_in_model(lora, model)
    trained = [each for each in model.parameters() if each.requires_grad]
    with torch.autocast("cuda", torch.bfloat16):
        expected = SCORE(model(**inputs).logits.float().flatten(0, 1), targets.flatten())
    expected_gradients = torch.autograd.grad(expected, trained)

    with_room_for(monkeypatch, 256 * 1000)
    tokens = tokens_through_head(engine)
    with Casts((1000, model.config.hidden_size)) as casts:
        loss = engine.sum_over_tokens(inputs, targets, SCORE)
        gradients = torch.autograd.grad(loss, trained)
    assert (casts.count, tokens[:5]) == (1, [1, 256, 256, 256, 192])
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        assert (ours - theirs).norm() <= 0.02 * theirs.norm()


def test_evaluation_waits_for_the_gpu_no_more_often_in_many_parts(monkeypatch):
    engine, inputs, targets = prepared(1000, 16)
    tallies, syncs = [], []
    for tokens in (1024, 64):
        with_room_for(monkeypatch, tokens * 1000)
        with counting() as counts, torch.no_grad():
            tallies.append(token_tally(engine.sum_over_tokens(inputs, targets, token_sums)))
        syncs.append(counts.syncs.total())
    assert tallies[1] == pytest.approx(tallies[0], rel=1e-5)
    assert syncs[0] == syncs[1]
