"""What is stored is what was trained. A job runs here in one process, without Spark."""

import json
from dataclasses import replace

import peft
import pyarrow as pa
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom import plans
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.executor.channel import Channel
from sparkloom_server.inference.conversion import convert_weights
from sparkloom_server.models.lora import save_adapter
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.training.checkpoints import CheckpointShare
from sparkloom_server.training.export import write_model
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.run import Run
from tests.server.tasks.jobs import weights_in
from tests.server.tasks.text.text_models import causal, encoder_decoder, sentences

TEXTS = pa.table({"text": sentences(8)})
PAIRS = pa.table({"text": sentences(8), "label": sentences(8, seed=1)})
NUMBERS = pa.table({"features": [[1.0, 2.0], [3.0, 5.0]], "label": [1.0, 2.0]})
IDS = torch.tensor([[5, 9, 20, 21]])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKLOOM_CACHE", str(tmp_path / "cache"))


class Job:
    def __init__(self, tmp_path, base, rows, changed_settings=None, settled=None, **options):
        """`settled` is the server's task, where the rows decide its labels or options."""
        plan = plans.train_message("any/model", options)
        self.store = store = Store(str(tmp_path / "store"))
        self.channel, self.base = Channel(store, "stage", 0, 1), base
        files = put_folder(store, base, "base") if base else {}
        self.spec = ModelSpec(plan.task, files, None, plan.model_options, plan.hooks)
        if settled:
            self.spec = replace(self.spec, task=self.spec.settled_by(settled), labels=settled.labels)
        task = open_task(self.spec, store)
        settings = TrainingOptions(max_steps=3, workers=1, batch_size=4, gradient_accumulation_steps=1)
        settings.MergeFrom(
            TrainingOptions(lr_scheduler_type="constant", lr_scaling="none", strategy={"fedavg": {}})
        )
        settings.MergeFrom(
            TrainingOptions(optimizer={"adamw": {"lr": 0.05, "betas": [0.9, 0.999], "eps": 1e-8}})
        )
        settings.MergeFrom(TrainingOptions(**{"precision": "fp32", **(changed_settings or {})}))
        self.model = TrainingModel(task, settings, torch.device("cpu"))
        self.model.module.eval()
        with torch.no_grad():
            examples, self.validation = (
                task.annotate(self.model.engine, encode(rows).examples)
                for encode in (task.encode, task.encode_for_evaluation)
            )
        tables = (
            put_table(store, "rows", [put_block(store, "rows", each)]) for each in (examples, self.validation)
        )
        self.run = Run("job", str(tmp_path), self.spec, settings, *tables, False)
        Replica(self.run, store, self.model, 0).train(0, 3, lambda *_: None)
        self.model.module.eval()

    def export(self):
        return self.write().files

    def folder_of(self, files):
        return self.spec.trained(files).folder(self.store)

    def write(self, widening=None):
        share = CheckpointShare(self.store, "job", 3)
        for number, part in enumerate(self.model.state.slices):
            share.put_slice(number, self.model.state.values(part), {})
        base = self.base.as_uri() if self.base else ""
        return write_model(self.run, share.files, base, "model", self.channel, widening)

    def download(self):
        merged = convert_weights("fp32", False, self.spec.trained(self.export()), "merged", self.channel)
        return cached_folder(self.store, merged)


def custom(make):
    return sl.CustomTask(model_fn=make, loss="mse")


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("t5", {"target_modules": ["lm_head"]}),
        ("bart", {"target_modules": ["lm_head"]}),
    ],
)
def test_lora_on_a_tied_weight_is_stored_as_it_was_trained(tmp_path, model_type, lora):
    if model_type == "llama":
        base, rows, task = causal("llama", tie_word_embeddings=True), TEXTS, sl.CausalLM()
        loader, inputs = transformers.AutoModelForCausalLM, {"input_ids": IDS}
    else:
        base, rows, task = encoder_decoder(model_type), PAIRS, sl.Seq2Seq()
        loader, inputs = transformers.AutoModelForSeq2SeqLM, {"input_ids": IDS, "decoder_input_ids": IDS}
    job = Job(tmp_path, base, rows, task=task, lora=sl.LoRA(r=2, **lora))
    trained = job.model.module(**inputs).logits
    assert not trained.allclose(loader.from_pretrained(base)(**inputs).logits, atol=1e-2)
    torch.testing.assert_close(
        loader.from_pretrained(job.download())(**inputs).logits, trained, atol=1e-3, rtol=1e-3
    )


def test_an_adapter_names_its_base_and_keeps_the_generation_settings(tmp_path):
    base = causal("llama", eos_token_id=7)
    job = Job(tmp_path, base, TEXTS, task=sl.CausalLM(), lora=sl.LoRA(r=2))
    opened = peft.AutoPeftModel.from_pretrained(cached_folder(job.store, job.export()) / "adapter")
    torch.testing.assert_close(opened(IDS).logits, job.model.module(IDS).logits)
    assert json.loads((job.download() / "generation_config.json").read_text())["eos_token_id"] == [7, 0]

    save_adapter(job.model._adapted, tmp_path / "hub", f"corp/base@{'a' * 40}")
    config = peft.PeftConfig.from_pretrained(tmp_path / "hub")
    assert (config.base_model_name_or_path, config.revision) == ("corp/base", "a" * 40)


@pytest.mark.parametrize(
    ("in_buffer", "cause"), [(True, "shift has other values"), (False, "its outputs differ")]
)
def test_a_module_that_saves_only_part_of_itself_is_not_published(tmp_path, in_buffer, cause):
    def make():
        layer = torch.nn.Linear(2, 1)
        if in_buffer:
            layer.register_buffer("shift", torch.randn(1), persistent=False)
        else:
            layer.shift = torch.randn(1)
        layer.register_forward_hook(lambda layer, _, output: output + layer.shift)
        return layer

    with pytest.raises(sl.TrainingError, match=f"not published: {cause}"):
        Job(tmp_path, None, NUMBERS, task=custom(make)).export()


@pytest.mark.parametrize(
    ("in_buffer", "cause"), [(True, "shift has other values"), (False, "its outputs differ from one load")]
)
def test_a_module_whose_draw_comes_close_by_chance_is_not_published(tmp_path, in_buffer, cause):
    def make():
        layer = torch.nn.Linear(2, 1)
        # Each load is as near to the last as a lucky draw would be.
        with (tmp_path / "loads").open("a") as loads:
            loads.write(".")
            shift = torch.tensor([0.002 * loads.tell()])
        if in_buffer:
            layer.register_buffer("shift", shift, persistent=False)
        else:
            layer.shift = shift
        layer.register_forward_hook(lambda layer, _, output: output + layer.shift)
        return layer

    with pytest.raises(sl.TrainingError, match=f"not published: {cause}"):
        Job(tmp_path, None, NUMBERS, task=custom(make)).export()


def test_weights_that_a_module_moves_are_still_those_that_are_stored(tmp_path):
    """As flatten_parameters does to an LSTM's on CUDA."""

    def make():
        def move(layer, _):
            layer.weight.data = layer.weight.data.clone()

        layer = torch.nn.Linear(2, 1)
        torch.nn.init.zeros_(layer.weight)
        layer.register_forward_pre_hook(move)
        return layer

    job = Job(tmp_path, None, NUMBERS, task=custom(make))
    trained = job.model.module.weight.detach().clone()
    assert trained.all()
    assert weights_in(cached_folder(job.store, job.export()))["weight"].equal(trained)


def test_a_model_trained_on_the_users_own_batches_and_loss_is_stored(tmp_path):
    job = Job(
        tmp_path,
        causal("llama"),
        TEXTS,
        task=sl.CausalLM(),
        collate_fn=lambda examples: {"first": torch.tensor([each["input_ids"][:1] for each in examples])},
        loss_fn=lambda model, batch: model(batch["first"]).logits.square().mean(),
    )
    stored = transformers.AutoModelForCausalLM.from_pretrained(cached_folder(job.store, job.export()))
    torch.testing.assert_close(stored(IDS).logits, job.model.module(IDS).logits)


@pytest.mark.parametrize("overrides", [{"intermediate_size": 48}, {"num_hidden_layers": 3}])
def test_overrides_that_need_new_weights_need_from_scratch(tmp_path, overrides):
    options = {"task": sl.CausalLM(), "config_overrides": overrides}
    with pytest.raises(sl.PlanError, match=r"config_overrides adds or resizes.*from_scratch=True"):
        Job(tmp_path, causal("llama"), TEXTS, **options)
    config = Job(tmp_path, causal("llama"), TEXTS, from_scratch=True, **options).model.module.config
    assert overrides.items() <= config.to_dict().items()
