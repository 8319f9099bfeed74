import json

import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom.cli import main
from sparkloom_protos.v1.training_pb2 import ModelOptions
from sparkloom_server.coordinator.catalog.outline import Outline
from sparkloom_server.coordinator.memory.shape import shape_of
from tests.comparing import near
from tests.server.coordinator.tenancy.fake_hub import GATED
from tests.server.tasks.jobs import train
from tests.server.tasks.text.text_models import causal, sentences
from tests.servers import contents_of

TEXTS = [{"text": text} for text in sentences(64)]
TASK = sl.CausalLM(text="text", max_length=32)


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [
        *((name, "AutoModelForCausalLM") for name in ("llama", "qwen2", "gemma2", "mixtral", "phi3", "gpt2")),
        *((name, "AutoModel") for name in ("bert", "distilbert", "t5", "bart", "vit")),
    ],
)
def test_a_config_alone_tells_about_how_many_weights_there_are(model_type, auto_class):
    config = transformers.CONFIG_MAPPING[model_type]()
    with torch.device("meta"):
        weights = getattr(transformers, auto_class).from_config(config).num_parameters()
    outline = Outline({"model.safetensors": 0}, config.to_json_string().encode())
    assert shape_of(outline, ModelOptions()).weights == pytest.approx(weights, rel=0.15)


@pytest.mark.parametrize("config", [b"[1]", b"{", b'{"hidden_size": "wide", "num_hidden_layers": -1}'])
def test_without_a_usable_config_the_files_tell(config):
    assert shape_of(Outline({"model.safetensors": 4000}, config), ModelOptions()).weights == 1000


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(second):
    loom, requests = second.loom, second.requests
    with pytest.raises(
        sl.PlanError, match=r'1,100 million weights.*1\.8 GB.*lora=sl.LoRA\(\) and precision="int8"'
    ):
        loom.train(GATED, TEXTS, task=TASK)
    assert requests
    assert not any("safetensors" in each for each in requests)
    assert not any(job.info()["base_model"].startswith(GATED) for job in loom.jobs())


def files_in(store):
    """Less the counts of other tests' predictions, which arrive in their own time."""
    return sorted(
        file for file in contents_of(store) if {"hosts", "receipts", "spent.json"}.isdisjoint(file.parts)
    )


def test_a_dry_run_gives_the_plan_and_starts_nothing(second):
    server, loom, requests = second.server, second.loom, second.requests
    before = files_in(server.store)

    def plan(**options):
        return loom.train(GATED, TEXTS, task=TASK, dry_run=True, **options)

    full, lora, int4 = plan(), plan(lora=sl.LoRA()), plan(lora=sl.LoRA(), precision="int4")
    assert [(each.fits, each.precision) for each in (full, lora, int4)] == [
        (False, "bf16"),
        (False, "bf16"),
        (True, "int4"),
    ]
    assert full.trained_weights == full.weights == pytest.approx(1.1e9, rel=0.01)
    assert lora.trained_weights == pytest.approx(1_126_400, rel=0.3)
    assert full.peak_bytes == sum(full.parts.values()) > 16 * full.weights
    assert plan(shards=2).peak_bytes < 0.65 * full.peak_bytes
    assert plan(strategy=sl.DiLoCo()).peak_bytes == pytest.approx(full.peak_bytes + 8 * full.weights)
    assert 'precision="int8"' in lora.remedies
    assert int4.remedies == []
    assert int4.available_bytes == second.slot_gb * 1e9
    assert not any("safetensors" in each for each in requests)
    assert files_in(server.store) == before


def test_the_plan_chooses_only_what_the_user_left_open(second):
    def plan(tokens, **options):
        options |= {"task": sl.CausalLM(text="text", max_length=tokens), "lora": sl.LoRA(), "batch_size": 8}
        found = second.loom.train(GATED, TEXTS, precision="int4", dry_run=True, **options)
        return found.gradient_checkpointing, found.micro_batch_tokens, found.fits

    assert plan(4) == (False, 0, True)
    checkpoints, tokens, fits = plan(64)
    assert (checkpoints, fits) == (False, True)
    assert 64 <= tokens < 8 * 64
    assert plan(512)[::2] == (True, True)
    assert plan(512, gradient_checkpointing=False) == (False, 512, False)
    assert plan(512, micro_batch_tokens=4096) == (True, 4096, False)


def test_a_batch_that_would_not_fit_is_split_and_gives_the_same_loss(second, loom):
    # Wide enough inside that a batch's activations outgrow the slot, and yet quick.
    model = causal("llama", hidden_size=8, intermediate_size=16384, head_dim=4)
    options = {"task": TASK, "batch_size": 64, "epochs": 2, "optimizer": sl.SGD(lr=0.01)}
    (split, _), (whole, _) = (train(each, model, TEXTS, **options) for each in (second.loom, loom))
    assert 32 <= split.settings["micro_batch_tokens"] < 64 * 32
    assert any("in parts of up to" in note for note in split.notes)
    assert "micro_batch_tokens" not in whole.settings
    assert split.history()[-1]["loss"] == near(whole.history()[-1]["loss"])


def test_executors_say_what_they_have_and_the_command_line_shows_it(server, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("text\nthe cat\nthe dog\n")
    command = [
        "train",
        str(tmp_path / "rows.csv"),
        "--model",
        causal("llama").as_uri(),
        "--task",
        "causal-lm",
    ]
    command += ["--text", "text", "--dry-run", "--remote", server.url]
    assert not main([*command, "--workers", "1", "--json"])
    alone = json.loads(capsys.readouterr().out)
    assert not main([*command, "--workers", "2", "--json"])
    assert 1e8 < json.loads(capsys.readouterr().out)["available_bytes"] < alone["available_bytes"] / 2
    assert alone["fits"] is True
    assert not main(command)
    assert "peak in a slot" in capsys.readouterr().out
