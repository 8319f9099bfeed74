import random

import pytest
import torch

from sparkloom_server.inference.engines.generation import attention
from sparkloom_server.inference.engines.generation.prefill import prefill
from sparkloom_server.inference.engines.generation.prefix_cache import PrefixCache, token_bytes
from sparkloom_server.inference.engines.generation.slot_cache import SlotCache, shared_parts
from sparkloom_server.inference.engines.own_attention import CAUSAL_TYPES
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.inference.loaded import engine_for
from tests.server.inference.engines.test_generation import BYTE_ENDS, each_alone
from tests.server.tasks.text.prompts.asking import ask, chat_model, tokens_read
from tests.server.tasks.text.text_models import sentences

INSTRUCTION = "Read the document, and then answer the question. "
DOCUMENTS = [f"{number} " * 40 for number in range(3)]
PROMPTS = [INSTRUCTION + text + question for text in DOCUMENTS for question in ("", "who", "why so", "who")]
PROMPTS += [INSTRUCTION + "alone " * 20, *sentences(3)]
OPTIONS = {"max_new_tokens": 8, "eos_token_id": BYTE_ENDS}


def tokens(loaded, prompts, **options):
    return [each["token_ids"] for each in ask(loaded, prompts, token_ids=True, **OPTIONS, **options)]


def room_for(cells, model, monkeypatch):
    monkeypatch.setenv("SPARKLOOM_PREFIX_CACHE_MB", str((cells + 0.5) * token_bytes(model) / 1e6))


@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_prompts_that_share_prefixes_get_what_each_gets_alone(model_type):
    loaded = chat_model(model_type)
    engine, expected = engine_for(loaded[1], "fp32"), each_alone(loaded, PROMPTS, **OPTIONS)
    assert tokens(loaded, PROMPTS, engine=engine) == expected
    assert tokens(loaded, PROMPTS[::-1], engine=engine, batch_size=3) == expected[::-1]


def test_a_prefix_is_computed_once_within_a_batch_and_across_batches():
    loaded = chat_model()
    options = {"engine": engine_for(loaded[1], "fp32"), "max_new_tokens": 1}
    with tokens_read(loaded[1]) as read:
        ask(loaded, PROMPTS, **options)
    assert len(read) == len({text[:end] for text in PROMPTS for end in range(1, len(text) + 1)})
    with tokens_read(loaded[1]) as read:
        ask(loaded, [INSTRUCTION + DOCUMENTS[1] + "new?"], **options)
    assert loaded[0].tokenizer.decode(read) == "new?"


@torch.no_grad()
def test_sequences_being_written_hold_no_copy_of_what_they_share():
    task, model = chat_model()
    prompts = sorted(task.token_ids(PROMPTS[:12]))
    prefixes, borders = PrefixCache(model, lasting=False), shared_parts(prompts)
    assert borders == [[0, len(INSTRUCTION), len(INSTRUCTION) + 80]] * 12
    slots = SlotCache(model, prefixes, 12)
    slots.admit(prefill(model, prefixes, prompts)[0], borders)
    assert sorted(map(len, slots.shared_cells)) == [len(INSTRUCTION), 80, 80, 80]
    assert slots._layers[0].shape[3] < len(INSTRUCTION)


@pytest.mark.parametrize("cells", [0, 40, 400])
def test_a_full_cache_stays_within_its_bound_and_gives_the_same_results(cells, monkeypatch):
    loaded, draw = chat_model(), random.Random(cells)
    room_for(cells, loaded[1], monkeypatch)
    engine = engine_for(loaded[1], "fp32")
    prompts = PROMPTS + [text * 9 for text in sentences(12, longest=4)]
    expected = dict(zip(prompts, each_alone(loaded, prompts, **OPTIONS), strict=True))
    for _ in range(15):
        batch = draw.choices(prompts, k=draw.randint(1, 9))
        assert tokens(loaded, batch, engine=engine, batch_size=draw.randint(1, 4)) == [
            expected[each] for each in batch
        ]
        assert sum(each.nbytes for each in engine.prefixes.layers.values()) <= cells * token_bytes(loaded[1])


def test_the_prefix_in_use_outlasts_the_rows(monkeypatch):
    loaded = chat_model()
    room_for(150, loaded[1], monkeypatch)
    options = {"engine": engine_for(loaded[1], "fp32"), "max_new_tokens": 1}
    with tokens_read(loaded[1]) as read:
        for letter in "abcdefghij":
            ask(loaded, [INSTRUCTION + letter * 40], **options)
    assert len(read) == len(INSTRUCTION) + 400


def test_nothing_is_kept_after_a_failure_or_for_weights_that_may_change():
    _, model = loaded = chat_model()
    frozen, training = engine_for(model, "fp32"), TorchEngine(model)
    failing = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        tokens(loaded, PROMPTS, engine=frozen)
    before = tokens(loaded, PROMPTS, engine=training)
    assert tokens(loaded, PROMPTS, engine=frozen) == before == each_alone(loaded, PROMPTS, **OPTIONS)
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert tokens(loaded, PROMPTS, engine=training) == each_alone(loaded, PROMPTS, **OPTIONS) != before


def test_the_attention_of_other_devices_equals_the_cpus():
    torch.manual_seed(0)
    parts = (
        *torch.randn(3, 2, 2, 5, 8),
        attention.additive_mask(torch.ones(5, 5).tril().bool(), torch.float32),
    )
    torch.testing.assert_close(
        attention.partial_attention_by_products(*parts, None), attention.partial_attention(*parts, None)
    )
