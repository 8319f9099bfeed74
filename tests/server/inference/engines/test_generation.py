import json
import shutil
from collections import Counter

import pyarrow as pa
import pytest
import torch

from sparkloom import CausalLM, Seq2Seq
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.engines.generation import running_batch
from sparkloom_server.inference.engines.own_attention import CAUSAL_TYPES
from sparkloom_server.models.decoding import DecodingSettings
from tests.server.tasks.by_hand import as_pretrained, predict
from tests.server.tasks.text.text_models import POSITIONS, causal, encoder_decoder, sentence_pieces, sentences

PROMPTS = sentences(10, longest=7)
# So many end tokens that a random model's answers have all sorts of lengths.
ENDS = list(range(3, 48, 9))
BYTE_ENDS = list(range(3, 256, 9))
SAMPLING = {"do_sample": True, "seed": 3, "max_new_tokens": 12}


def load(model_type, **settings):
    if model_type in (*running_batch.ENCODER_DECODER_TYPES, "blenderbot-small"):
        return as_pretrained(Seq2Seq(), encoder_decoder(model_type, **settings))
    return as_pretrained(CausalLM(), causal(model_type, **settings))


def generate(loaded, prompts=PROMPTS, **options):
    return predict(*loaded, pa.table({"text": prompts}), token_ids=True, **options)


def tokens(loaded, prompts=PROMPTS, **options):
    return [answer["token_ids"] for answer in generate(loaded, prompts, **options)]


def each_alone(loaded, prompts=PROMPTS, **options):
    """Plain transformers."""
    task, model = loaded
    found = []
    for prompt in prompts:
        inputs = task.tokenizer(prompt, return_tensors="pt")
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        found += model.generate(**inputs, **options)[:, start:].tolist()
    return found


@pytest.mark.parametrize("model_type", [*CAUSAL_TYPES, *running_batch.ENCODER_DECODER_TYPES])
def test_the_running_batch_gives_what_each_prompt_gets_alone(model_type):
    task, model = loaded = load(model_type)
    assert running_batch.fits(
        model, DecodingSettings.resolve(InferenceOptions(), model.generation_config.to_diff_dict())
    )
    options = {"max_new_tokens": 10, "repetition_penalty": 1.5}
    options["eos_token_id"] = BYTE_ENDS if len(task.tokenizer) > 256 else ENDS
    assert tokens(loaded, batch_size=4, **options) == each_alone(loaded, **options)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("bloom", {}), ("mistral", {"sliding_window": 4}), ("mamba", {}), ("blenderbot-small", {})],
)
def test_other_models_fall_back_with_the_same_results(model_type, settings):
    loaded = load(model_type, **settings)
    assert not running_batch.fits(loaded[1], DecodingSettings())
    options = {"max_new_tokens": 6, "eos_token_id": BYTE_ENDS}
    assert tokens(loaded, **options) == each_alone(loaded, **options)


@pytest.mark.parametrize("model_type", ["gpt2", "bart"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 5},
        {"min_length": 9, "suppress_tokens": list(range(100, 200))},
        {"forced_bos_token_id": 70},
        {"num_beams": 3, "length_penalty": 2.0},
        {"num_beams": 2, "no_repeat_ngram_size": 2, "early_stopping": True},
    ],
    ids=str,
)
def test_decoding_options_mean_what_they_do_in_transformers(model_type, options):
    loaded, options = load(model_type), {"max_new_tokens": 8, "eos_token_id": BYTE_ENDS, **options}
    assert tokens(loaded, **options) == each_alone(loaded, **options)


def test_max_length_counts_the_prompt():
    loaded = load("gpt2")
    assert tokens(loaded, max_length=36) == each_alone(loaded, max_length=36)


def test_beams_return_several_sequences():
    loaded, options = load("gpt2"), {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2}
    answers = generate(loaded, **options)
    assert [one["token_ids"] for row in answers for one in row["sequences"]] == each_alone(loaded, **options)
    assert all(row["text"] == row["sequences"][0]["text"] for row in answers)


def test_the_models_own_generation_config_is_honoured(tmp_path):
    folder = shutil.copytree(causal(), tmp_path / "model")
    banned = [[token] for token in range(1, 200)]
    config = {"max_new_tokens": 5, "bad_words_ids": banned, "eos_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(config))
    loaded = as_pretrained(CausalLM(), folder)
    assert tokens(loaded) == each_alone(loaded) != tokens(load("gpt2"), max_new_tokens=5)


def test_finished_sequences_cost_nothing_and_leave_their_slots_to_others():
    loaded, rows_by_step = load("gpt2"), []
    # Equal prompts would share their first logits.
    prompts = [f"{text} {number}" for number, text in enumerate(sentences(48, longest=3))]
    options = {**SAMPLING, "max_new_tokens": 40, "eos_token_id": BYTE_ENDS}
    generate(loaded, ["warm"], max_new_tokens=1)
    loaded[1].lm_head.register_forward_hook(lambda _, __, out: rows_by_step.append(out.shape[:2].numel()))
    lengths = [len(ids) for ids in tokens(loaded, prompts, batch_size=8, **options)]
    assert max(lengths) > 5 * min(lengths)
    assert sum(rows_by_step) == sum(lengths)
    assert len(rows_by_step) < sum(max(lengths[start : start + 8]) for start in range(0, 48, 8))


@pytest.mark.parametrize("model_type", ["gpt2", "t5", "bloom"])
@pytest.mark.parametrize(
    "options", [{"top_p": 0.9, "temperature": 1.5}, {"top_k": 0}, {"num_beams": 2}], ids=str
)
def test_a_seeded_sample_depends_on_neither_batches_nor_neighbours(model_type, options):
    loaded, options = load(model_type), {**SAMPLING, "temperature": 3.0, **options}
    together = tokens(loaded, **options)
    assert tokens(loaded, PROMPTS[::-1], batch_size=3, **options) == together[::-1]
    assert tokens(loaded, PROMPTS[4:5], **options) == together[4:5]
    assert tokens(loaded, **{**options, "seed": 4}) != together


@pytest.mark.parametrize("model_type", ["gpt2", "bart"])
def test_both_loops_draw_the_same_samples(model_type, monkeypatch):
    loaded = load(model_type)
    options = {
        **SAMPLING,
        "num_return_sequences": 2,
        "repetition_penalty": 1.3,
        "stop_strings": list("aeiou"),
    }
    fast = generate(loaded, **options)
    assert {one["finish_reason"] for row in fast for one in row["sequences"]} == {"stop", "length"}
    monkeypatch.setattr(running_batch, "fits", lambda *_: False)
    assert generate(loaded, **options) == fast


def test_without_a_seed_equal_prompts_get_different_samples():
    assert len(set(map(tuple, tokens(load("gpt2"), ["ada"] * 8, do_sample=True, max_new_tokens=12)))) == 8


@pytest.mark.parametrize(
    "options",
    [{"top_k": 0}, {"top_k": 4, "temperature": 0.5}, {"top_p": 0.4}, {"min_p": 0.4}, {"typical_p": 0.3}],
    ids=str,
)
def test_samples_follow_transformers_distribution(options):
    task, model = loaded = load("gpt2")
    options = {"do_sample": True, "max_new_tokens": 1, **options}
    inputs = task.tokenizer("ada", return_tensors="pt")
    step = model.generate(**inputs, **options, output_scores=True, return_dict_in_generate=True)
    expected, drawn = step.scores[0][0].softmax(-1), Counter()
    for seed in range(12):
        (answer,) = generate(loaded, ["ada"], seed=seed, num_return_sequences=250, **options)
        drawn.update(one["token_ids"][0] for one in answer["sequences"])
    assert all(expected[token] > 0 for token in drawn)
    shares = torch.tensor([drawn[token] / 3000 for token in range(len(expected))])
    assert ((shares - expected).abs() <= 4.5 * (expected / 3000).sqrt() + 1e-3).all()


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_stop_string_may_span_tokens_and_is_not_sought_in_the_prompt(num_beams):
    loaded = load("gpt2")
    # With no reward for length, a beam that stops early wins.
    options = {"max_new_tokens": 20, "num_beams": num_beams, "no_repeat_ngram_size": 2, "length_penalty": 0}
    options["suppress_tokens"] = [0, *range(95, 257)]
    (free,) = generate(loaded, ["the cat"], **options)
    stop = free["text"][3:6]
    (stopped,) = generate(loaded, ["the cat"], stop_strings=["cat", stop], **options)
    assert (free["finish_reason"], stopped["finish_reason"]) == ("length", "stop")
    assert stopped["text"].index(stop) == len(stopped["text"]) - 3


def test_a_continuation_keeps_its_leading_space():
    task, _ = loaded = as_pretrained(CausalLM(), causal("llama", sentence_pieces))
    others = [token for token in range(len(task.tokenizer)) if task.tokenizer.decode([token]) != "cat"]
    assert generate(loaded, ["the"], max_new_tokens=2, suppress_tokens=others)[0]["text"] == " cat cat"


@pytest.mark.parametrize("num_beams", [1, 2])
def test_prompts_that_are_empty_or_too_long_are_answered(num_beams):
    loaded, long = load("gpt2"), "the cat sat " * 9000
    options = {"num_beams": num_beams, "suppress_tokens": [0]}
    expected = each_alone(loaded, ["<|endoftext|>", long[-(POSITIONS - 4) :]], max_new_tokens=4, **options)
    assert tokens(loaded, ["", long], max_new_tokens=4, **options) == expected
    answers = generate(loaded, ["ada", long], max_new_tokens=10**9, **options)
    assert [len(answer["token_ids"]) for answer in answers] == [POSITIONS - 3, POSITIONS // 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.7}, "Pass do_sample=True"),
        ({"length_penalty": 2}, "Pass num_beams"),
        ({"num_return_sequences": 2}, "at least as many num_beams"),
        ({"max_new_tokens": 2, "min_new_tokens": 3}, "must not be above"),
        ({"max_new_tokens": 2, "max_length": 3}, "not both"),
        ({"eos_token_id": [999]}, "no token 999"),
    ],
)
def test_options_that_do_not_go_together_are_refused_while_planning(options, message):
    with pytest.raises(PlanError, match=message):
        load("gpt2")[0].predictor(InferenceOptions(**options))
