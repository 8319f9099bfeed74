"""The estimate of a layer's activations, beside what autograd keeps of transformers' own layer."""

import pytest
import torch
import transformers

from sparkloom_protos.v1.training_pb2 import LoRA, ModelOptions, TrainingOptions
from sparkloom_server.coordinator.catalog.outline import Outline
from sparkloom_server.coordinator.memory.estimate import Demand, Estimate
from sparkloom_server.coordinator.memory.shape import Shape, shape_of

TOKENS = 16
USUAL = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 256}
WIDE_HEADS = USUAL | {"head_dim": 32, "num_key_value_heads": 2}
MODELS = {
    "bert": USUAL,
    "modernbert": USUAL | {"intermediate_size": 96},
    "gpt2": {"n_embd": 64, "n_head": 4},
    "llama": USUAL,
    "qwen3": WIDE_HEADS,
    "gemma2": WIDE_HEADS,
    "gemma3_text": WIDE_HEADS,
}


def config_of(model_type, layers):
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    settings = MODELS[model_type] | ids | {"vocab_size": 8, "num_hidden_layers": layers}
    return transformers.AutoConfig.for_model(model_type, **settings)


def settings(precision, batch_size=1):
    return TrainingOptions(precision=precision, batch_size=batch_size, strategy={"allreduce": {}})


def kept(config, precision, rows):
    model, saved = transformers.AutoModel.from_config(config).train(), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast("cpu", enabled=precision == "bf16"),
    ):
        model(torch.ones(rows, TOKENS, dtype=torch.long))
    return sum(each.nbytes() for each in saved.values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model_type", MODELS)
def test_one_more_layer_takes_about_what_autograd_keeps_for_a_row(model_type, precision):
    real, planned = [], []
    for config in (config_of(model_type, 2), config_of(model_type, 3)):
        real.append(kept(config, precision, 2) - kept(config, precision, 1))
        shape = shape_of(Outline({}, config.to_json_string().encode()), ModelOptions())
        planned.append(
            Estimate(Demand(shape, None, TOKENS, False, True), settings(precision)).activations(TOKENS)
        )
    # The estimate also counts two layers more than there are.
    assert 0.85 < (planned[1] - planned[0]) / (real[1] - real[0]) < 1.3


def test_a_gpu_needs_room_for_validation_however_small_the_batch_is():
    shape = Shape(weights=10**9, width=2048, layers=16, heads=32, inner=16384, vocabulary=128_000)
    demand = Demand(shape, LoRA(), TOKENS, True, True, gpu_bytes=80 << 30)
    small, larger = (Estimate(demand, settings("bf16", rows)) for rows in (1, 8))
    # The feed-forward part's first products for 16,384 tokens, and a part's logits in fp32.
    assert small.peak - small.parts["frozen weights"] > 16384 * shape.inner * 2 + (80 << 30) // 512 * 4
    assert larger.peak == small.peak
