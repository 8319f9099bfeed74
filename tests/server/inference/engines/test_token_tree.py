from functools import partial

import pytest
import torch
from torch.nn import functional

from sparkloom_server.inference.engines.own_attention import CAUSAL_TYPES
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.batching import IGNORED
from tests.server.inference.engines.test_token_logits import loaded
from tests.server.tasks.text.text_models import causal

SCORE = partial(functional.cross_entropy, reduction="sum")
# A row that is another's prefix, a repeated row, rows that part and meet again, and a pad token as text.
ROWS = [[5, 6, 7, 8, 9], [5, 6], [9, 6, 7], [5, 6, 7, 8, 9], [5, 6, 0, 8], [5, 7, 7, 8, 9, 0]]


def batch_of(rows, side="right"):
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    ids, mask = pad([torch.tensor(row) for row in rows]), pad([torch.ones(len(row)).long() for row in rows])
    targets = torch.randint(5, 50, ids.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": mask}, targets.masked_fill(mask == 0, IGNORED)


def tokens_computed(model, inputs, targets):
    """Checks the loss and its gradient against those of the padded batch."""
    expected = SCORE(model(**inputs).logits.flatten(0, 1), targets.flatten())
    expected_gradients = torch.autograd.grad(expected, model.parameters(), allow_unused=True)
    tokens = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel())):
        loss = TorchEngine(model).sum_over_tokens(inputs, targets, SCORE)
    gradients = torch.autograd.grad(loss, model.parameters(), allow_unused=True)
    torch.testing.assert_close((loss, gradients), (expected, expected_gradients), atol=1e-3, rtol=1e-4)
    return tokens[-1]


@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_padding_is_never_computed_and_a_shared_prefix_only_once(model_type):
    assert tokens_computed(loaded(causal(model_type)), *batch_of(ROWS)) == 15


@pytest.mark.parametrize("seed", range(10))
def test_any_rows_give_the_gradients_of_the_padded_batch(seed):
    torch.manual_seed(seed)
    rows = [torch.randint(5, 7, (int(length),)).tolist() for length in torch.randint(1, 9, (1 + seed,))]
    prefixes = {tuple(row[: end + 1]) for row in rows for end in range(len(row))}
    assert tokens_computed(loaded(causal("llama")), *batch_of(rows)) == len(prefixes)


def test_a_sliding_window_left_padding_and_checkpointing_keep_the_padded_batch():
    assert tokens_computed(loaded(causal("mistral", sliding_window=2)), *batch_of(ROWS)) == 36
    model = loaded(causal("llama"))
    assert tokens_computed(model, *batch_of(ROWS, "left")) == 36
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    assert tokens_computed(model.train(), *batch_of(ROWS)) == 36


def test_attention_keeps_its_dropout():
    engine = TorchEngine(loaded(causal("llama", attention_dropout=0.5)).train())
    assert len({engine.sum_over_tokens(*batch_of(ROWS), SCORE).item() for _ in range(2)}) == 2


@pytest.mark.parametrize("length", [20, 130])
def test_in_bf16_the_gradient_points_the_same_way(length):
    model = loaded(causal("llama"))
    batch = batch_of([[5] * length + row for row in ROWS])
    losses = (TorchEngine(model, mixed=mixed).sum_over_tokens(*batch, SCORE) for mixed in (False, True))
    exact, rough = (torch.autograd.grad(loss, model.get_input_embeddings().weight)[0] for loss in losses)
    assert (rough - exact).norm() < 0.1 * exact.norm()
