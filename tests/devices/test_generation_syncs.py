"""A step of generation asks as little of the host for 256 rows as for 8, under every option."""

import json
import shutil
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import pyarrow as pa
import pytest
import torch
import transformers

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.device import configure_gpu
from sparkloom_server.inference.loaded import engine_for
from sparkloom_server.inference.prediction import predict_rows, predictor_for
from sparkloom_server.models import decoding
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.models.precision import Precision
from sparkloom_server.tasks.registry import task_class
from sparkloom_server.tasks.text.local_backend import LocalBackend
from tests.devices.counting import counting
from tests.server.tasks.text.text_models import causal, encoder_decoder

pytestmark = pytest.mark.gpu

FEW, MANY = 8, 256
MODELS = {
    # The running batch writes for these two.
    "llama": lambda: causal("llama", max_position_embeddings=128),
    "bart": lambda: encoder_decoder("bart"),
    # And transformers' loop for these.
    "sliding": lambda: causal("mistral", sliding_window=4),
    "bloom": lambda: causal("bloom"),
    "blenderbot": lambda: encoder_decoder("blenderbot-small"),
    "mamba": lambda: causal("mamba"),
}
# So many that some rows end at each step.
ENDS = list(range(5, 256, 5))
SAMPLE = {"do_sample": True, "seed": 1}
SCHEMA = json.dumps({"enum": [1, 20, 300, 4000, 50000]})
CHOICES = ["a", "ab", "b", "cat"]


@dataclass
class Way:
    options: dict = field(default_factory=dict)
    # Entries of the model's generation config.
    config: dict = field(default_factory=dict)
    model: str = "llama"

    def __str__(self):
        return "-".join([self.model, *self.options, *self.config])


# In these the host waits once in a step, for its tokens.
ONE_SYNC = [
    Way({"details": True, "token_ids": True}),
    Way({"precision": "bf16"}),
    Way({"do_sample": True}),
    Way({**SAMPLE, "temperature": 2.0, "top_k": 0, "top_p": 0.9}),
    Way({**SAMPLE, "min_p": 0.1, "typical_p": 0.8, "num_return_sequences": 2}, {"epsilon_cutoff": 0.01}),
    Way({"repetition_penalty": 1.5}),
    Way({"no_repeat_ngram_size": 2}),
    Way({"min_new_tokens": 2}),
    Way({"min_length": 5, "max_length": 8}),
    Way({"suppress_tokens": list(range(100, 200))}, {"forced_eos_token_id": [5, 10]}),
    Way({"stop_strings": list("aeiou")}),
    Way({"schema": SCHEMA}),
    Way({"schema": SCHEMA, **SAMPLE, "repetition_penalty": 1.5}),
    Way({"choices": CHOICES}),
    Way({"choices": CHOICES, "all_scores": True}),
    Way({"choices": CHOICES, "text_only": True}),
    Way({"chat": True, "chat_template_kwargs": '{"a": 1}', "continue_final_message": True}),
    Way(
        {"template": "{text}?", "system": "Say what this is, and say no more.", "examples": '[[["a"], "b"]]'}
    ),
]
# In these transformers has syncs of its own.
OTHERS = [
    Way(SAMPLE, {"top_h": 0.5, "eta_cutoff": 0.01}),
    Way({"max_input_length": 5}, model="bart"),
    Way({"forced_bos_token_id": 71, "repetition_penalty": 1.5, "min_length": 3}, model="bart"),
    Way({"schema": SCHEMA}, model="bart"),
    Way({"num_beams": 2, "length_penalty": 2.0, "early_stopping": True, "stop_strings": ["a"]}),
    Way({"num_beams": 2, "no_repeat_ngram_size": 2, "repetition_penalty": 1.5}, model="bart"),
    Way({"num_beams": 2, **SAMPLE, "eos_token_id": [5, 10]}),
    Way({"repetition_penalty": 1.5, "stop_strings": ["a"]}, model="sliding"),
    Way({**SAMPLE, "min_new_tokens": 2}, model="bloom"),
    Way({"schema": SCHEMA}, model="sliding"),
    *(Way({"choices": CHOICES}, model=model) for model in ("bart", "sliding", "bloom", "mamba")),
    Way({}, {"bad_words_ids": [[7], [9, 11]], "sequence_bias": [[[8], 2.0]], "begin_suppress_tokens": [6]}),
    Way({}, {"exponential_decay_length_penalty": [1, 1.5], "renormalize_logits": True}),
    Way({}, {"guidance_scale": 2.0, "remove_invalid_values": True}),
    Way({}, {"encoder_repetition_penalty": 2.0}, "bart"),
    Way({}, {"encoder_no_repeat_ngram_size": 1}, "blenderbot"),
]
# Each prompt has a time of its own. transformers seeds a generator from the host for each row's watermark.
ONE_ROW_AT_A_TIME = [Way({}, {"max_time": 1000.0}), Way({}, {"watermarking_config": {"bias": 3.0}})]


def opened(way, device, scratch):
    folder = MODELS[way.model]()
    if way.config:
        folder = shutil.copytree(folder, scratch / "model", dirs_exist_ok=True)
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"_from_model_config": False} | way.config))
    return loaded(folder, device, way.options.get("precision", "fp32"))


@cache
def loaded(folder, device, precision):
    kind = "seq2seq" if transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder else "causal_lm"
    task = task_class(kind)(getattr(tasks_pb2.Task(), kind), ModelFolder.on_disk(folder, None), None)
    task.settle_pretrained()
    return task, task.load_model(for_training=False).to(
        device, Precision.named(precision).dtype or torch.float32
    )


def options_of(way, rows):
    usual = {"batch_size": rows}
    if "choices" not in way.options:
        usual |= {} if "max_length" in way.options else {"max_new_tokens": 4}
        # Beam search keeps more candidates for each end token.
        usual |= {} if {"schema", "num_beams"} & way.options.keys() else {"eos_token_id": ENDS}
    return InferenceOptions(**usual | way.options)


def prompts(count):
    """Of two lengths."""
    return [f"{number * 37 % 1000:03}{'!' * (number % 2)}" for number in range(count)]


def answer(task, model, texts, options):
    configure_gpu()
    # Without TF32, a GPU's answers are the CPU's.
    engine = engine_for(model, options.precision or "fp32")
    values, errors, _ = predict_rows(
        task, LocalBackend(task, engine), "generate", options, (pa.array(texts),)
    )
    assert not any(error and "max_new_tokens" not in error for error in errors.to_pylist())
    return values.to_pylist()


class Run:
    """A step lasts from one use of the model's head to the next, so it has its sampling and its refills."""

    def __init__(self, task, model, texts, options):
        marks, head = [], model.get_output_embeddings()

        def mark(*_):
            marks.append((counts.syncs.copy(), counts.calls.total(), counts.bytes_to_host))

        with counting() as counts, head.register_forward_hook(mark):
            self.answers = answer(task, model, texts, options)
            mark()
        steps = [[after - before for before, after in zip(*pair, strict=True)] for pair in pairwise(marks)]
        syncs, calls, sizes = zip(*steps, strict=True)
        self.steps, self.all_syncs = len(steps), counts.syncs
        # Those of the worst step.
        self.syncs, self.calls, self.bytes_to_host = max(syncs, key=Counter.total), max(calls), max(sizes)


def few_and_many(way, scratch):
    """With more prompts than places, so that some join as others finish."""
    on_gpu = opened(way, "cuda", scratch)
    return [Run(*on_gpu, prompts(rows * 3 // 2), options_of(way, rows)) for rows in (FEW, MANY)]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one["text"], one["finish_reason"]) == (other["text"], other["finish_reason"])
        assert one.get("score") == pytest.approx(other.get("score"), abs=1e-3)


@pytest.mark.parametrize("way", [*ONE_SYNC, *OTHERS], ids=str)
def test_a_step_costs_the_host_no_more_for_many_rows(way, tmp_path):
    if {"chat", "template"} & way.options.keys():
        # Chats need its marks on control tokens.
        pytest.importorskip("transformers", "5.27")
    few, many = few_and_many(way, tmp_path)
    assert many.syncs.total() == few.syncs.total(), (few.syncs, many.syncs)
    assert way not in ONE_SYNC or many.syncs.total() == 1, many.syncs
    # Nor are there more steps, or more syncs before the first.
    assert many.steps <= 2 * few.steps
    assert many.all_syncs.total() <= 2 * few.all_syncs.total()
    # Longer prompts are read in more blocks, but no row has a call of its own.
    assert many.calls - few.calls < (MANY - FEW) / 4
    # A quarter of one row's logits.
    assert many.bytes_to_host / MANY < len(opened(way, "cuda", tmp_path)[0].tokenizer)
    samples, rounds = way.options.get("do_sample"), "precision" in way.options
    if rounds or (samples and "seed" not in way.options):
        return
    assert_same(many.answers[: len(few.answers)], few.answers)
    if not (samples and "num_beams" in way.options):
        on_cpu = opened(way, "cpu", tmp_path)
        assert_same(few.answers, answer(*on_cpu, prompts(len(few.answers)), options_of(way, FEW)))


@pytest.mark.parametrize(
    "way",
    [
        *ONE_ROW_AT_A_TIME,
        *(
            Way({}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, model)
            for model in ("llama", "bart")
        ),
    ],
    ids=str,
)
def test_a_row_gets_what_transformers_gives_it_alone(way, tmp_path):
    task, model = opened(way, "cuda", tmp_path)
    found = answer(task, model, prompts(3), InferenceOptions(max_new_tokens=6, token_ids=True))
    for text, each in zip(prompts(3), found, strict=True):
        written = model.generate(**task.tokenizer(text, return_tensors="pt").to("cuda"), max_new_tokens=6)
        assert each["token_ids"] == written[0, 1 if model.config.is_encoder_decoder else len(text) :].tolist()


def test_many_shared_prefixes_add_no_calls(tmp_path):
    way = Way({"min_new_tokens": 4})

    def decoding_calls(rows):
        texts = [f"{number // 2:03} is a document that two rows share {number % 2}" for number in range(rows)]
        short, long = (
            InferenceOptions(min_new_tokens=tokens, max_new_tokens=tokens, batch_size=rows)
            for tokens in (2, 3)
        )
        with counting() as before:
            answer(*opened(way, "cuda", tmp_path), texts, short)
        with counting() as after:
            found = answer(*opened(way, "cuda", tmp_path), texts, long)
        assert_same(found[:FEW], answer(*opened(way, "cpu", tmp_path), texts[:FEW], long))
        return after.calls.total() - before.calls.total(), after.syncs.total() - before.syncs.total()

    (few_calls, few_syncs), (many_calls, many_syncs) = decoding_calls(FEW), decoding_calls(MANY)
    assert many_calls <= few_calls
    assert many_syncs == few_syncs == 1


@torch.inference_mode()
def test_sampled_beams_are_drawn_without_replacement(tmp_path):
    task, model = opened(Way(), "cuda", tmp_path)
    options, count = {"do_sample": True, "num_beams": 2, "top_k": 0, "max_new_tokens": 1}, 2000
    shares = model(**task.tokenizer("ada", return_tensors="pt").to("cuda")).logits[0, -1].softmax(-1).cpu()
    # Beam search draws two tokens for each beam, and returns the likeliest.
    candidates = shares.expand(count, -1).multinomial(4, generator=torch.Generator().manual_seed(0))
    expected = candidates.gather(1, shares[candidates].argmax(1, keepdim=True))[:, 0]
    found = answer(task, model, ["ada"] * count, InferenceOptions(token_ids=True, **options))
    drawn = torch.tensor([each["token_ids"][0] for each in found])
    ours, theirs = (each.bincount(minlength=len(task.tokenizer)) for each in (drawn, expected))
    assert ((ours - theirs).abs() <= 5.5 * (ours + theirs).sqrt()).all()


def test_every_option_is_covered_or_refused(tmp_path):
    covered = {field.name for way in ONE_SYNC + OTHERS for field, _ in options_of(way, FEW).ListFields()}
    of_other_tasks = {"logits": True, "threshold": 0.5, "logits_to_keep": 1, "truncate_dim": 1}
    of_other_tasks |= {"prompt": "a", "language": "de", "max_image_size": 64}
    assert set(InferenceOptions.DESCRIPTOR.fields_by_name) == covered | of_other_tasks.keys()
    for name, value in of_other_tasks.items():
        with pytest.raises(PlanError, match=f"no use for {name}"):
            predictor_for(opened(Way(), "cpu", tmp_path)[0], "generate", InferenceOptions(**{name: value}))


def test_every_setting_of_a_generation_config_is_covered_or_refused():
    ways = ONE_SYNC + OTHERS + ONE_ROW_AT_A_TIME
    covered = {name for way in ways for name in way.config}
    covered |= {field.name for way in ways for field, _ in options_of(way, FEW).ListFields()}
    settings = dict.fromkeys(transformers.GenerationConfig().to_dict(), "set")
    for name in decoding.in_effect(settings).keys() - covered:
        with pytest.raises(PlanError, match=f"{name}=.*cannot be honoured"):
            decoding.require_honoured({name: "set"})
