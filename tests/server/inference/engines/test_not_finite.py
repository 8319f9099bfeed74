import json
import shutil

import pytest
import torch

import sparkloom as sl
from sparkloom_server.executor.failures import NotFinite
from sparkloom_server.inference.loaded import engine_for
from tests.server.tasks.by_hand import as_pretrained
from tests.server.tasks.text.prompts.asking import ask
from tests.server.tasks.text.text_models import causal, encoder_decoder

GOOD = ["the cat sat", "the cat ran on"]
WAYS = [
    {},
    {"do_sample": True, "seed": 1, "top_p": 0.9},
    {"num_beams": 2},
    {"num_beams": 2, "do_sample": True, "seed": 1},
    {"schema": '{"type": "boolean"}'},
    {"choices": ["yes", "no"]},
]


def overflowing(folder, options):
    """In fp16, with one letter whose embedding is too large for that."""
    task, model = as_pretrained(options, folder)
    table = (model.get_encoder() if model.config.is_encoder_decoder else model).get_input_embeddings()
    table.weight = torch.nn.Parameter(table.weight.detach().clone())
    table.weight.data[task.token_ids(["Z"])[0]] = 1e5
    return (task, model), engine_for(model.half(), "auto")


@pytest.mark.parametrize("model_type", ["llama", "bloom", "bart"])
@pytest.mark.parametrize("options", WAYS, ids=str)
def test_an_overflow_is_no_answer_and_spoils_no_later_one(model_type, options):
    folder, task = (encoder_decoder, sl.Seq2Seq) if model_type == "bart" else (causal, sl.CausalLM)
    loaded, engine = overflowing(folder(model_type), task())
    options = {"engine": engine, **options, **({} if "choices" in options else {"max_new_tokens": 6})}
    before = [answer["text"] for answer in ask(loaded, GOOD, **options)]
    with pytest.raises(NotFinite):
        ask(loaded, [*GOOD, "the cat Z sat"], **options)
    assert not engine.prefixes.layers
    assert [answer["text"] for answer in ask(loaded, GOOD, **options)] == before


@pytest.mark.parametrize(
    "settings",
    [{"remove_invalid_values": True}, {"do_sample": True, "top_h": 0.5, "eta_cutoff": 0.1}],
    ids=str,
)
def test_no_generation_config_hides_an_overflow(settings, tmp_path):
    folder = shutil.copytree(causal("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    loaded, engine = overflowing(folder, sl.CausalLM())
    with pytest.raises(NotFinite):
        ask(loaded, ["a Z"], engine=engine, max_new_tokens=3)


def test_transformers_loop_stops_at_the_first_overflow():
    (task, model), engine = overflowing(causal("bloom"), sl.CausalLM())
    steps = []
    model.register_forward_hook(lambda *_: steps.append(1))
    with pytest.raises(NotFinite):
        engine.generate_tokens(
            **task.tokenizer("a Z", return_tensors="pt"), max_new_tokens=9, min_new_tokens=9
        )
    assert len(steps) == 1
