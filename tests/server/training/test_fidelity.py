"""The check before publishing, and the type that it settles on. Jobs run in this process, without Spark."""

import json

import peft
import pyarrow as pa
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sparkloom as sl
from sparkloom_server.evaluation.tallies import tally_examples
from sparkloom_server.inference.conversion import convert_weights
from sparkloom_server.inference.loaded import with_engine
from sparkloom_server.models.arithmetic import fp32_arithmetic
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.folders import put_folder
from sparkloom_server.training.adaptation import AdaptedModel
from sparkloom_server.training.model_cache import keep_model
from sparkloom_server.training.preparation import Widening
from tests.server.tasks.by_hand import by_role, for_training
from tests.server.tasks.cases import CASES
from tests.server.tasks.jobs import weights_in
from tests.server.tasks.text.text_models import causal, encoder, encoder_decoder, in_16_bits
from tests.server.tasks.vision.pictures import rectangles, tiny_image_model
from tests.server.training.test_export import IDS, TEXTS, Job, own_cache  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOADER = transformers.AutoModelForCausalLM
# Of a model that is small enough to be checked without paging.
SMALL = Widening(weights=1, slot_bytes=0)


@torch.no_grad()
def kept_share(job, module):
    """How much of the change in the logits the module has, and the size of its error beside that change."""
    start = LOADER.from_pretrained(job.base, dtype=torch.float32)(IDS).logits
    with fp32_arithmetic():
        change, found = job.model.module(IDS).logits - start, module(IDS).logits - start
    return ((found * change).sum() / change.square().sum()).item(), ((found - change).norm() / change.norm())


def tuned(tmp_path, base, lr, **options):
    return Job(tmp_path, base, TEXTS, {"optimizer": {"adamw": {"lr": lr}}}, task=sl.CausalLM(), **options)


def in_bf16(tmp_path, base, lr, **options):
    settings = {"optimizer": {"adamw": {"lr": lr}}, "precision": "bf16"}
    return Job(tmp_path, base, TEXTS, settings, task=sl.CausalLM(), **options)


@pytest.mark.parametrize("in_bits", [16, 32])
@pytest.mark.parametrize("lora", [None, sl.LoRA(r=2)], ids=["in full", "LoRA"])
def test_a_planted_loss_of_a_tenth_of_a_small_change_is_caught(tmp_path, monkeypatch, in_bits, lora):
    base = in_16_bits(causal("llama")) if in_bits == 16 else causal("llama")
    job = (in_bf16 if in_bits == 16 else tuned)(tmp_path, base, 2e-4 if lora else 2e-5, lora=lora)
    save, start = AdaptedModel.save, weights_in(base)

    def save_with_a_loss(model, target, name):
        save(model, target, name)
        [file] = target.rglob("*.safetensors")
        saved = load_file(file)
        for key, weight in saved.items():
            if "lora_A" not in key:
                saved[key] = weight.lerp(start.get(key, 0 * weight).float(), 0.1)
        save_file(saved, file, {"format": "pt"})

    assert job.export()
    monkeypatch.setattr(AdaptedModel, "save", save_with_a_loss)
    for widening in (None, SMALL):
        with pytest.raises(sl.TrainingError, match=r"not published: its outputs differ, and lack 10% of"):
            job.write(widening)


@pytest.mark.parametrize(
    ("stored", "precision", "lora", "lr"),
    [
        (torch.bfloat16, "bf16", sl.LoRA(r=2), 1e-5),
        (torch.bfloat16, "bf16", sl.LoRA(r=2, modules_to_save=["lm_head"]), 5e-2),
        (torch.bfloat16, "bf16", sl.LoRA(r=2, freeze_a=True), 5e-2),
        (torch.bfloat16, "int8", sl.LoRA(r=2), 1e-3),
        (torch.bfloat16, "fp32", sl.LoRA(r=2, target_modules=["embed_tokens", "q_proj"]), 1e-3),
        (torch.float16, "bf16", sl.LoRA(r=2), 1e-3),
        (torch.bfloat16, "bf16", None, 5e-2),
    ],
)
def test_a_small_model_is_stored_as_a_paged_one_is(tmp_path, stored, precision, lora, lr):
    settings = {"optimizer": {"adamw": {"lr": lr}}, "precision": precision}
    job = Job(tmp_path, in_16_bits(causal("llama"), stored), TEXTS, settings, task=sl.CausalLM(), lora=lora)
    paged = job.write()
    keep_model(job.run.folder, job.spec, job.store, job.model)
    small = job.write(SMALL)
    assert (small.why_wider, small.as_validated) == (paged.why_wider, paged.as_validated)
    # peft writes its sets of names in any order.
    names = paged.files.keys() - {"adapter/adapter_config.json"}
    assert small.files.keys() == paged.files.keys()
    assert {name: small.files[name].sha256 for name in names} == {
        name: paged.files[name].sha256 for name in names
    }


@pytest.mark.parametrize(
    ("lora", "types"),
    [
        (sl.LoRA(r=2), [torch.bfloat16]),
        (sl.LoRA(r=2, target_modules=["lm_head"]), [torch.bfloat16, torch.float32]),
    ],
)
def test_a_small_base_is_loaded_in_fp32_only_for_an_adapter_on_a_tied_weight(
    tmp_path, monkeypatch, lora, types
):
    job = in_bf16(tmp_path, in_16_bits(causal("llama", tie_word_embeddings=True)), 1e-5, lora=lora)
    keep_model(job.run.folder, job.spec, job.store, job.model)
    load, loaded = ModelFolder.load_model, []

    def counted(folder, *arguments, **options):
        loaded.append(folder.loading.dtype)
        return load(folder, *arguments, **options)

    monkeypatch.setattr(ModelFolder, "load_model", counted)
    assert "predicts and is downloaded in fp32" in job.write(SMALL).why_wider
    assert loaded == types


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lora", [None, sl.LoRA(r=2)], ids=["in full", "LoRA"])
@pytest.mark.parametrize(("lr", "is_wider"), [(1e-5, True), (5e-2, False)])
def test_a_download_has_16_bits_only_if_they_keep_what_was_learned(tmp_path, stored, lora, lr, is_wider):
    base = in_16_bits(causal("llama"), stored)
    job = (in_bf16 if stored == torch.bfloat16 else tuned)(tmp_path, base, lr, lora=lora)
    written = job.write()
    files = convert_weights(
        "" if not lora else job.folder_of(written.files).merging_precision,
        False,
        job.spec.trained(written.files),
        "merged",
        job.channel,
    )
    download = LOADER.from_pretrained(cached_folder(job.store, files))
    assert download.dtype == (torch.float32 if is_wider else stored)
    assert ("in fp32" in written.why_wider) == is_wider
    assert kept_share(job, download)[0] == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"custom-task", "embedding-with-scores"}))
@pytest.mark.parametrize("lora", [None, sl.LoRA(r=2, target_modules="all-linear")], ids=["in full", "LoRA"])
def test_every_task_on_a_16_bit_base_is_stored_with_the_loss_that_it_validates_with(tmp_path, name, lora):
    case = CASES[name]
    base, rows = in_16_bits(case.model()), pa.Table.from_pylist(case.rows(4, 0))
    settled, settings = for_training(case.task, base, rows), {"optimizer": {"adamw": {"lr": 1e-5}}}
    rows = by_role(rows, settled.training_columns())
    job = Job(tmp_path, base, rows, {**settings, "precision": "bf16"}, settled, task=case.task, lora=lora)

    def loss(task, engine):
        return task.metrics(tally_examples(task, engine, job.validation))["loss"]

    stored = with_engine(job.spec.trained(job.export()).plan(job.store), "cpu", "auto")
    assert loss(*stored) == pytest.approx(loss(job.model.task, job.model.engine), rel=1e-4)


def test_a_partly_frozen_model_is_wider_as_a_whole(tmp_path):
    job = in_bf16(tmp_path, in_16_bits(causal("llama")), 1e-5, freeze=["*.layers.0", "*.embed_tokens"])
    folder = cached_folder(job.store, job.export())
    assert {each.dtype for each in weights_in(folder).values()} == {torch.float32}
    assert kept_share(job, LOADER.from_pretrained(folder))[1] < 0.01


@pytest.mark.parametrize("lr", [1e-12, 1e-6])
@pytest.mark.parametrize("lora", [None, sl.LoRA(r=2)], ids=["in full", "LoRA"])
def test_a_model_that_rounds_its_constants_in_16_bits_is_published(tmp_path, lora, lr):
    job = in_bf16(tmp_path, in_16_bits(causal("gemma")), lr, lora=lora)
    assert "in fp32" in job.write().why_wider


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_an_adapter_of_an_earlier_release_is_not_rounded_into_its_base(tmp_path, precision):
    job = in_bf16(tmp_path, in_16_bits(causal("llama")), 1e-5, lora=sl.LoRA(r=2))
    files = job.export()
    del files["merging.json"]
    (tmp_path / "old").mkdir()
    config = {**json.loads(job.store.get(files["config.json"])), "dtype": "bfloat16"}
    (tmp_path / "old" / "config.json").write_text(json.dumps(config))
    files |= put_folder(job.store, tmp_path / "old", "old")

    module = with_engine(job.spec.trained(files).plan(job.store), "cpu", precision)[1].module
    assert module.dtype == torch.bfloat16
    assert kept_share(job, module)[1] < 0.01
    assert job.folder_of(files).merging_precision == "fp32"


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}], ids=["fp32", "bf16"])
def test_lora_on_a_resnet_is_published_with_the_statistics_that_moved(tmp_path, settings):
    base, rows = tiny_image_model("resnet"), rectangles(8).select(["image", "label"])
    options = {"task": sl.ImageClassification(), "lora": sl.LoRA(r=2, target_modules=["convolution"])}
    job = Job(tmp_path, base, rows, settings, for_training(options["task"], base, rows), **options)
    loader, pixels = transformers.AutoModelForImageClassification, torch.randn(2, 3, 32, 32)
    name = "resnet.embedder.embedder.normalization.running_mean"
    moved, files = job.model.module.get_buffer(name), job.export()
    assert not moved.allclose(weights_in(base)[name], atol=1e-3)
    with torch.no_grad(), fp32_arithmetic():
        trained = job.model.module(pixels).logits

    served = with_engine(job.spec.trained(files).plan(job.store), "cpu", "auto")[1].module
    adapter = cached_folder(job.store, files) / "adapter"
    with_peft = peft.PeftModel.from_pretrained(loader.from_pretrained(base), adapter)
    merged = loader.from_pretrained(job.download())
    assert merged.get_buffer(name).equal(moved)
    for module in (served, with_peft, merged):
        # Training in bf16 has rounded the frozen weights.
        tolerance = 0.02 * trained.abs().max().item() if settings else 1e-4
        torch.testing.assert_close(module(pixels).logits, trained, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("folder", "inputs"),
    [
        (lambda: causal("llama"), {"input_ids": IDS}),
        (lambda: causal("gpt2"), {"input_ids": IDS}),
        (encoder, {"input_ids": IDS}),
        (encoder_decoder, {"input_ids": IDS, "decoder_input_ids": IDS}),
        (lambda: tiny_image_model("vit"), {"pixel_values": torch.linspace(-1, 1, 3072).view(1, 3, 32, 32)}),
        (
            lambda: tiny_image_model("resnet"),
            {"pixel_values": torch.linspace(-1, 1, 3072).view(1, 3, 32, 32)},
        ),
    ],
    ids=["llama", "gpt2", "bert", "t5", "vit", "resnet"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fp32_arithmetic_gives_what_the_widened_model_does(folder, inputs, mode):
    [name] = transformers.AutoConfig.from_pretrained(folder()).architectures
    model = getattr(transformers, name).from_pretrained(folder(), dtype=torch.bfloat16)
    with mode(), fp32_arithmetic():
        found = model(**inputs)[0]
    torch.testing.assert_close(found, model.float()(**inputs)[0], atol=1e-4, rtol=1e-4)
