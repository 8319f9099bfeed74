"""Each row of a batch gets what a freshly loaded model gives it alone in transformers, over drawn settings.

SPARKLOOM_TEST_DRAWS=20 tries twenty times as many.
"""

import copy
import os
import random
from collections import Counter
from functools import cached_property

import pyarrow as pa
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.loaded import engine_for
from sparkloom_server.models import decoding
from sparkloom_server.models.positions import most_positions
from tests.server.inference.engines import drawn_models
from tests.server.inference.engines.drawn_models import (
    BORDER,
    DECODERS,
    GREEDY_SETTINGS,
    ROPE_TYPES,
    SAMPLING_SETTINGS,
    config_of,
    saved,
    some_of,
)
from tests.server.tasks.by_hand import as_pretrained, evaluate, predict
from tests.server.tasks.text.text_models import WORDS, tiny_config, whole_words

DRAWS = int(os.environ.get("SPARKLOOM_TEST_DRAWS", "1"))
NEW_TOKENS = 5
CHOICES = ["cat", "dog ran", "dog sat on", "yes and no"]
SCALED = [
    *(("llama", kind) for kind in ROPE_TYPES),
    *(("phi3", "longrope"), ("gemma3_text", "dynamic"), ("gemma3_text", "longrope")),
]


def texts_around_the_border(draw):
    """Some stay below it, some cross it as they grow, and some begin past it. They all begin alike."""
    lengths = [2 * BORDER + 5, 1, 4, BORDER - 4, BORDER - 2, BORDER - 2, BORDER - 1, BORDER, BORDER + 3]
    return [" ".join(["the", "cat", *draw.choices(WORDS, k=length)][:length]) for length in lengths]


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found).float(), expected.float(), atol=2e-4, rtol=2e-3)


class Case:
    def __init__(self, folder, draw, options=None, auto_class="AutoModelForCausalLM"):
        self.task, self.model = as_pretrained(options or sl.CausalLM(), folder)
        self.engine = engine_for(self.model, "fp32")
        self._plain = getattr(transformers, auto_class).from_pretrained(folder)
        self.texts = texts_around_the_border(draw)
        self.whole = whole_words()(self.texts)["input_ids"]
        self.prompts = self.whole if self.model.config.is_encoder_decoder else [i[:-1] for i in self.whole]
        kinds = str(getattr(self.model.config, "rope_parameters", "")) + self.model.config.model_type
        self._remembers = "dynamic" in kinds or "bird" in kinds

    def fresh(self):
        return copy.deepcopy(self._plain) if self._remembers else self._plain

    def alone(self, ids):
        return self.fresh()(input_ids=torch.tensor([ids]), use_cache=False)

    def predict(self, **options):
        return predict(self.task, self.model, pa.table({"text": self.texts}), engine=self.engine, **options)

    @cached_property
    def written_alone(self):
        expected = []
        for ids in self.prompts:
            inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids)).long()}
            written = self.fresh().generate(**inputs, max_new_tokens=NEW_TOKENS)[0].tolist()
            expected.append(written[1 if self.model.config.is_encoder_decoder else len(ids) :])
        return expected

    def check_generate(self):
        answers = self.predict(token_ids=True, max_new_tokens=NEW_TOKENS)
        assert [answer["token_ids"] for answer in answers] == self.written_alone

    def check_choices(self):
        answers = self.predict(choices=CHOICES, all_scores=True)
        spelled = self.task.token_ids(CHOICES)
        starts = {tuple(ids[:at]) for ids in spelled for at in range(len(ids))}
        for prompt, answer in list(zip(self.prompts, answers, strict=True))[::2]:
            after = {start: self.alone([*prompt, *start]).logits[0, -1].log_softmax(-1) for start in starts}
            sums = [sum(after[tuple(ids[:at])][token] for at, token in enumerate(ids)) for ids in spelled]
            close([each["score"] for each in answer["scores"]], torch.stack(sums).softmax(0))

    def check_forward_and_evaluate(self):
        expected = [self.alone(ids).logits[0] for ids in self.whole]
        forward = self.task.logits_predictor(InferenceOptions(batch_size=len(self.whole)))
        found = forward.run(self.engine, pa.table({"input_ids": self.whole})).to_pylist()
        close([token for row in found for token in row], torch.cat(expected))
        targets = torch.tensor([token for ids in self.whole for token in ids[1:]])
        loss = torch.nn.functional.cross_entropy(torch.cat([each[:-1] for each in expected]), targets)
        close(evaluate(self.task, self.model, pa.table({"text": self.texts}))["loss"], loss)

    def check_all(self):
        with torch.inference_mode():
            self.check_generate()
            self.check_choices()
            self.check_forward_and_evaluate()
            # Now with whatever the calls above have left behind.
            self.check_generate()


@pytest.mark.parametrize(("model_type", "rope_type"), SCALED)
def test_every_type_of_rope(model_type, rope_type, tmp_path):
    Case(saved(tmp_path, config_of(model_type, rope_type)), random.Random(0)).check_all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("model_type", DECODERS)
def test_drawn_configs(model_type, seed, tmp_path):
    draw = random.Random(f"{model_type} {seed}")
    rope_type = draw.choice(("default", "longrope") if model_type == "phi3" else ROPE_TYPES)
    case = Case(saved(tmp_path, config_of(model_type, rope_type, draw)), draw)
    # Qwen2 would read the saved one as a tokenizer of its own kind.
    case.task.folder.tokenizer = whole_words()
    case.check_all()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("xlm", {"causal": True}),
        ("gemma4_unified_text", {"sliding_window": 5}),
        ("llama", {"is_causal": False}),
        (
            "llama4_text",
            {"floor_scale": BORDER, "attn_scale": 1.0, "no_rope_layers": [0, 1], "intermediate_size_mlp": 8},
        ),
    ],
)
def test_decoders_with_ways_of_their_own(model_type, settings, tmp_path):
    Case(saved(tmp_path, tiny_config(model_type, whole_words(), **settings)), random.Random(0)).check_all()


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
@torch.inference_mode()
def test_decoders_as_classifiers_and_embedders(rope_type, tmp_path):
    config, head = config_of("llama", rope_type), "AutoModelForSequenceClassification"
    case = Case(saved(tmp_path / "a", config, head), random.Random(0), sl.TextClassification(), head)
    found = [answer["logits"] for answer in case.predict(logits=True, batch_size=16)]
    close(found, torch.cat([case.alone(ids).logits for ids in case.whole]))
    options = sl.Embedding(pooling="mean", normalize=False, max_length=4 * BORDER)
    case = Case(saved(tmp_path / "b", config, "AutoModel"), random.Random(0), options, "AutoModel")
    close(case.predict(batch_size=16), torch.cat([case.alone(ids)[0].mean(1) for ids in case.whole]))


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
def test_a_training_batch_has_the_gradient_of_its_rows_alone(rope_type, tmp_path):
    case = Case(saved(tmp_path, config_of("llama", rope_type)), random.Random(0))
    batch = case.task.collate(case.task.encode(pa.table({"text": case.texts})).examples, training=True)
    case.model.train()
    score = torch.nn.CrossEntropyLoss(reduction="sum")
    case.task.sum_over_targets(case.engine, batch, score).backward()
    expected = 0
    for ids in map(torch.tensor, case.whole):
        plain = case.fresh()
        expected += torch.autograd.grad(
            score(plain(ids[None]).logits[0, :-1], ids[1:]), plain.lm_head.weight
        )[0]
    close(case.model.lm_head.weight.grad, expected)


@torch.inference_mode()
def test_bigbird_keeps_its_sparse_attention_after_a_short_text(tmp_path):
    sizes = {"block_size": 2, "num_random_blocks": 1}
    head = "AutoModelForSequenceClassification"
    folder = saved(tmp_path / "a", tiny_config("big_bird", whole_words(), **sizes), head)
    case = Case(folder, random.Random(0), sl.TextClassification(), head)
    found = [answer["logits"] for answer in case.predict(logits=True, batch_size=16)]
    close(found, torch.cat([case.alone(ids).logits for ids in case.whole]))
    head = "AutoModelForSeq2SeqLM"
    folder = saved(tmp_path / "b", tiny_config("bigbird_pegasus", whole_words(), **sizes), head)
    case = Case(folder, random.Random(0), sl.Seq2Seq(), head)
    case.check_generate()
    case.check_generate()


@pytest.mark.parametrize(
    ("model_type", "stated", "rope", "context"),
    [
        ("llama", 4096, {"rope_type": "dynamic", "factor": 4.0}, 16384),
        ("llama", 4096, {"rope_type": "linear", "factor": 2.0}, 8192),
        (
            "qwen3",
            40960,
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
            2**17,
        ),
        ("llama", 2**17, drawn_models.rope("llama3", 2.0**15)["rope_parameters"], 2**17),
        ("gemma3_text", 2**17, {"rope_type": "linear", "factor": 8.0}, 2**17),
    ],
)
def test_a_context_is_as_long_as_its_rope_is_scaled(model_type, stated, rope, context):
    config = transformers.CONFIG_MAPPING[model_type](max_position_embeddings=stated, rope_scaling=dict(rope))
    assert most_positions(config, None) == context


def with_generation_config(model_type, generation, folder):
    config = tiny_config(model_type, whole_words())
    task, head = (sl.Seq2Seq(), "Seq2SeqLM") if config.is_encoder_decoder else (sl.CausalLM(), "CausalLM")
    head = f"AutoModelFor{head}"
    return Case(saved(folder, config, head, generation), random.Random(0), task, head)


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("name", GREEDY_SETTINGS)
def test_drawn_generation_configs(name, seed, tmp_path):
    draw = random.Random(f"{name} {seed}")
    generation = some_of(GREEDY_SETTINGS, draw.randint(0, 3), draw) | {name: GREEDY_SETTINGS[name][-1]}
    # transformers' guidance runs only decoders.
    model_type = draw.choice(["llama", "bloom", *(() if "guidance_scale" in generation else ("bart", "t5"))])
    with_generation_config(model_type, generation, tmp_path).check_generate()


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("name", SAMPLING_SETTINGS)
def test_drawn_ways_of_sampling(name, seed, tmp_path):
    draw = random.Random(f"{name} {seed}")
    generation = some_of(SAMPLING_SETTINGS, draw.randint(0, 2), draw) | {name: SAMPLING_SETTINGS[name][-1]}
    case = with_generation_config("llama", {"do_sample": True, **generation}, tmp_path)
    case.texts, ids = case.texts[2:3], torch.tensor(case.prompts[2:3])
    step = case.fresh().generate(ids, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    expected = step.scores[0][0].softmax(-1)
    (answer,) = case.predict(max_new_tokens=1, token_ids=True, seed=seed, num_return_sequences=1000)
    drawn = Counter(each["token_ids"][0] for each in answer["sequences"])
    shares = torch.tensor([drawn[token] / 1000 for token in range(len(expected))])
    assert ((shares - expected).abs() <= 4.5 * (expected / 1000).sqrt()).all()


REFUSED = {
    "penalty_alpha": {"penalty_alpha": 0.6, "top_k": 4},
    "dola_layers": {"dola_layers": "high"},
    "num_beam_groups": {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0},
    "force_words_ids": {"num_beams": 2, "force_words_ids": [[7]]},
    "constraints": {"num_beams": 2, "constraints": [[7]]},
    "token_healing": {"token_healing": True},
    "is_assistant": {"is_assistant": True},
    "temperature": {"do_sample": True, "temperature": 0.0},
    "cache_implementation": {"cache_implementation": "quantized"},
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, tmp_path):
    case = with_generation_config("llama", REFUSED[name], tmp_path)
    with pytest.raises(PlanError, match=f"{name}=.*cannot be honoured"):
        case.task.predictor(InferenceOptions())


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_ways_to_be_faster_change_no_token(model_type, tmp_path):
    faster = {"prompt_lookup_num_tokens": 2, "cache_implementation": "offloaded", "prefill_chunk_size": 3}
    plain, case = (
        with_generation_config(model_type, each, tmp_path / str(len(each))) for each in ({}, faster)
    )
    assert case.predict(max_new_tokens=NEW_TOKENS) == plain.predict(max_new_tokens=NEW_TOKENS)


def test_every_setting_of_transformers_is_drawn_or_refused_or_changes_no_token():
    # test_generation.py has these.
    elsewhere = {"max_length", "max_new_tokens", "stop_strings", "do_sample", "num_return_sequences"}
    settings = dict.fromkeys(transformers.GenerationConfig().to_dict(), "set")
    assert decoding.in_effect(settings).keys() <= {
        *GREEDY_SETTINGS,
        *SAMPLING_SETTINGS,
        *REFUSED,
        *elsewhere,
    }
