"""Many adapters on one base, as a runner loads them."""

import gc
import weakref
from dataclasses import replace

import peft
import pyarrow as pa
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor import model_cache
from sparkloom_server.inference.loaded import with_engine
from sparkloom_server.inference.prediction import Predict, predict_rows
from sparkloom_server.models.arithmetic import fast_kernels
from sparkloom_server.models.model_folder import ADAPTER_WEIGHTS
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.tasks.text.local_backend import LocalBackend
from tests.comparing import near
from tests.server.inference.adapted import Base, memory_of, share_weights
from tests.server.tasks.cases import CASES
from tests.server.tasks.text.text_models import causal, encoder_decoder, in_16_bits
from tests.server.tasks.vision.seeing_models import photo, seeing_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LLAMA = replace(CASES["causal-lm"], model=lambda: causal("llama", tie_word_embeddings=True))
CLASSIFIER = CASES["text-classification"]
IDS = torch.tensor([[5, 9, 20, 21]])
TOKENS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKLOOM_CACHE", str(tmp_path / "cache"))
    model_cache.drop(model_cache.loaded_keys())
    yield
    model_cache.drop(model_cache.loaded_keys())


def folder_of(model):
    return cached_folder(model.environment.store, model.model_spec.files)


@torch.no_grad()
def logits(model, **more):
    return model.load()[1](**TOKENS, **more).logits


@torch.no_grad()
def with_peft(model, auto_class="AutoModelForCausalLM", dtype=torch.float32, **more):
    plain = getattr(transformers, auto_class).from_pretrained(folder := folder_of(model), dtype=dtype)
    adapted = peft.PeftModel.from_pretrained(plain, folder / "adapter").eval()
    # With the engine's kernels, since others round 16 bits differently.
    with fast_kernels(plain.device, dtype):
        return adapted(**TOKENS, **more).logits.float()


def generate(model, text="the cat sat on the mat"):
    options = InferenceOptions(max_new_tokens=4)
    return Predict(model, "generate", options).column(pa.table({"text": [text]})).to_pylist()


def require_answers_of_own_copies(models, rows, **given):
    """An own copy is loaded by peft."""
    options, arguments = InferenceOptions(**given), tuple(each.combine_chunks() for each in rows.columns)
    for model in models:
        model.load()
    for model in models:
        task, engine = with_engine(model.task(), "cpu", model.precision or "auto")
        alone = predict_rows(task, LocalBackend(task, engine), "predict", options, arguments)[0]
        assert Predict(model, "predict", options).column(rows).to_pylist() == near(alone.to_pylist(), 1e-3)
        assert alone.null_count == 0


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.auto_class])
def test_each_task_answers_on_a_shared_base_as_with_its_own_copy(tmp_path, name):
    base = Base(tmp_path, case := CASES[name])
    models, rows = [base.adapter() for _ in range(2)], pa.Table.from_pylist(case.rows(4, 2))
    require_answers_of_own_copies(models, rows.select(range(case.inputs)), **case.options)
    assert share_weights(*models)


@pytest.mark.parametrize("kind", ["idefics3", "llava"])
def test_models_that_see_generate_and_choose_on_a_shared_base(tmp_path, kind):
    base = Base(tmp_path, replace(LLAMA, model=lambda: seeing_folder(kind)))
    models, rows = [base.adapter() for _ in range(2)], pa.table({"image": [photo(0), photo(1)]})
    for options in ({"max_new_tokens": 4}, {"choices": ["ada", "bob"], "all_scores": True}):
        require_answers_of_own_copies(models, rows, template="{image}Who?", **options)
    assert share_weights(*models)


def test_an_adapter_in_int8_has_its_own_weights(tmp_path):
    base = Base(tmp_path, CLASSIFIER)
    models = [base.adapter("int8") for _ in range(2)]
    require_answers_of_own_copies(models, pa.table({"text": ["cat dog"]}), logits=True)
    assert not share_weights(*models)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_any_adapters_and_their_base_give_pefts_logits_in_turn(tmp_path, monkeypatch, precision, dtype):
    base = Base(tmp_path, replace(LLAMA, model=lambda: in_16_bits(LLAMA.model())))
    shapes = [
        {},
        {"r": 4, "lora_alpha": 3, "lora_dropout": 0.5, "target_modules": ["all-linear"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"]},
        # Only peft loads this one.
        {"target_modules": ["embed_tokens", "q_proj"]},
    ]
    *models, itself = [base.adapter(precision, **each) for each in shapes] + [base.itself(precision)]
    plain = transformers.AutoModelForCausalLM.from_pretrained(base.case.model(), dtype=dtype)
    expected = [*(with_peft(each, dtype=dtype) for each in models), plain(**TOKENS).logits.float()]
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    monkeypatch.setenv("SPARKLOOM_MODELS_PER_WORKER", "3")
    for model, wanted in 2 * list(zip([*models, itself], expected, strict=True)):
        torch.testing.assert_close(logits(model), wanted, atol=tolerance, rtol=tolerance)
    assert all(share_weights(each, itself) for each in models[:-1])
    assert not any(each.allclose(expected[-1], atol=0.05) for each in expected[:-1])


def test_classifiers_keep_their_own_classes(tmp_path):
    base, rows = Base(tmp_path, CLASSIFIER), CLASSIFIER.rows(12, 0)
    counts = (2, 5, 2)
    models = [
        base.adapter(rows=[row | {"topic": f"{kind}-{n % count}"} for n, row in enumerate(rows)])
        for kind, count in enumerate(counts)
    ]
    for model, count in 2 * list(zip(models, counts, strict=True)):
        assert logits(model).shape == (1, count)
        torch.testing.assert_close(logits(model), with_peft(model, CLASSIFIER.auto_class))
    first, second = map(memory_of, models[:2])
    assert {name for name in first if first[name] != second[name]} == {"classifier.weight", "classifier.bias"}


def test_a_model_that_reads_its_layers_weights_takes_adapters(tmp_path):
    base = Base(tmp_path, replace(CASES["seq2seq"], model=lambda: encoder_decoder("t5")))
    models, more = [base.adapter(target_modules=["wo"]) for _ in range(2)], {"decoder_input_ids": IDS}
    for model in 2 * models:
        wanted = with_peft(model, "AutoModelForSeq2SeqLM", **more)
        torch.testing.assert_close(logits(model, **more), wanted, atol=1e-3, rtol=1e-3)


def test_a_model_that_rescales_its_weights_shares_none(tmp_path):
    base = Base(tmp_path, replace(LLAMA, model=lambda: causal("rwkv", rescale_every=1)))
    first, second = base.itself(), base.itself()
    assert logits(first).equal(logits(second)) and logits(first).equal(logits(second))
    assert not share_weights(first, second)


def test_a_hundred_adapters_stay_loaded_on_one_base_and_one_copy_on_disk(tmp_path):
    base = Base(tmp_path, LLAMA)
    kinds = [base.adapter("bf16") for _ in range(2)]
    models = [replace(kinds[number % 2], id=str(number)) for number in range(100)]
    modules = [each.load()[1].module for each in models]
    assert all(each.load()[1].module is module for each, module in zip(models, modules, strict=True))
    assert len({each.lm_head.weight for each in modules}) == 1
    assert len({id(each.load()[0].tokenizer) for each in models}) == 1
    assert len({(folder_of(each) / "model.safetensors").resolve() for each in (*kinds, base.itself())}) == 1


def test_a_full_process_drops_adapters_and_keeps_their_base(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "_is_full", lambda: True)
    base = Base(tmp_path, LLAMA)
    first, *others = (base.adapter("bf16") for _ in range(4))
    weight = weakref.ref(first.load()[1].module.lm_head.weight)
    assert all(each.load()[1].module.lm_head.weight is weight() for each in others)
    assert len(model_cache.loaded_keys()) == 2
    Base(tmp_path, CASES["causal-lm"]).itself().load()
    assert weight() is None


def test_a_base_with_its_adapters_is_one_of_the_models_that_a_process_keeps(tmp_path):
    bases = [Base(tmp_path, LLAMA, tenant) for tenant in ("ada", "bob", "eve")]
    ada, bob, eve = ([base.adapter("bf16") for _ in range(2)] for base in bases)
    for model in (ada[0], *bob, ada[1], eve[0]):
        model.load()
    assert [key[2] for key in model_cache.loaded_keys()] == [each.id for each in (*ada, eve[0])]


def test_an_only_adapter_in_fp32_is_merged_until_another_comes(tmp_path):
    base = Base(tmp_path, LLAMA)
    first, second = base.adapter(), base.adapter()
    assert type(first.load()[1].module.model.layers[0].self_attn.q_proj) is torch.nn.Linear
    merged, module = logits(first), weakref.ref(first.load()[1].module)
    second.load()
    gc.collect()
    assert module() is None and share_weights(first, second)
    torch.testing.assert_close(logits(first), merged)


@pytest.mark.parametrize("is_public", [False, True])
def test_tenants_share_only_a_public_base_and_never_what_is_their_own(tmp_path, is_public):
    bases = [Base(tmp_path, LLAMA, tenant, is_public=is_public) for tenant in ("ada", "bob")]
    adas, bobs = models = [base.adapter("bf16") for base in bases]
    assert share_weights(adas, bobs) == is_public
    on_disk = {(folder_of(each) / "model.safetensors").stat().st_ino for each in models}
    assert len(on_disk) == (1 if is_public else 2)
    first, second = (each.load()[0].tokenizer for each in models)
    assert first is not second and (first._vocab is second._vocab) == is_public
    assert first("the cat") == second("the cat") == adas.task().tokenizer("the cat")
    assert share_weights(adas, replace(adas, tenant="borrower")) == is_public
    for model in models:
        torch.testing.assert_close(
            logits(model), with_peft(model, dtype=torch.bfloat16), atol=0.03, rtol=0.03
        )


def test_a_few_adapters_in_turn_keep_their_own_prompts_and_many_keep_none(tmp_path):
    base = Base(tmp_path, LLAMA)
    models = [base.adapter(target_modules=["all-linear"]) for _ in range(6)]
    alone = []
    for model in models:
        alone.append(generate(model))
        model_cache.drop(model_cache.loaded_keys())
    assert len(set(map(str, alone))) > 1
    for count, with_prompts in ((6, 1), (3, 3)):
        assert [generate(each) for each in 3 * models[:count]] == 3 * alone[:count]
        engines = [model_cache.get(key).engine for key in model_cache.loaded_keys()]
        assert sum("prefixes" in vars(each) for each in engines) == with_prompts


def test_an_adapter_that_cannot_be_read_harms_no_other(tmp_path):
    base = Base(tmp_path, LLAMA)
    good, bad = base.adapter("bf16"), base.adapter("bf16")
    before, files = logits(good), bad.model_spec.files
    cut = base.store.put("cut", base.store.get(files[ADAPTER_WEIGHTS])[:-100])
    with pytest.raises(sl.PlanError, match="cannot be read"):
        replace(bad, model_spec=replace(bad.model_spec, files=files | {ADAPTER_WEIGHTS: cut})).load()
    assert logits(good).equal(before) and share_weights(good, bad)


def test_adapters_leave_a_base_whose_cached_file_was_damaged(tmp_path):
    base = Base(tmp_path, LLAMA)
    models = [base.adapter() for _ in range(2)]
    before = [logits(each) for each in 2 * models]
    with (folder_of(models[0]) / "model.safetensors").open("r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(bytes(4000))
    torch.testing.assert_close([logits(each) for each in 2 * models], before)


def test_adapters_move_to_openvino_each_by_itself(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SPARKLOOM_OPENVINO_AFTER_SECONDS", "0")
    base = Base(tmp_path, CLASSIFIER)
    models = [base.adapter() for _ in range(3)]
    for model in 2 * models:
        model.load()
    engine = weakref.ref(models[0].load()[1])
    for model in models:
        torch.testing.assert_close(logits(model), with_peft(model, CLASSIFIER.auto_class), atol=1e-4, rtol=0)
    assert caplog.text.count("OpenVINO now runs") == 3
    # Only as many keep their conversions as this process would keep whole models.
    assert engine() is None
