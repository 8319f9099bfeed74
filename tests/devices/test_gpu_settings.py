"""The kernels that torch may use: TF32 only under precision="auto", and never cuDNN's attention."""

import pyarrow as pa
import pytest
import torch

from benchmarks.bare_job import BareJob
from sparkloom_server.executor.device import configure_gpu
from sparkloom_server.inference.loaded import engine_for
from tests.devices.on_device import OnDevice
from tests.server.tasks.text.text_models import causal, in_16_bits, sentences
from tests.topics import tiny_classifier, tiny_encoder, topic_rows

pytestmark = pytest.mark.gpu

TF32, FP32 = (True, True), (False, False)
TEXTS = pa.table({"text": sentences(8)})


def switches():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


def switches_in(module):
    seen = set()
    module.register_forward_hook(lambda *_: seen.add(switches()))
    return seen


def test_a_task_starts_in_fp32_and_without_cudnns_attention_whatever_the_last_one_left():
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(True)
    configure_gpu()
    # As transformers' CTC loss does. It raises if torch's two kinds of switch have been mixed.
    with torch.backends.cudnn.flags(enabled=False):
        pass
    assert switches() == FP32
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.real
def test_generation_runs_no_attention_of_cudnns():
    model = OnDevice("causal_lm", in_16_bits(causal("llama", head_dim=64)), "cuda", "auto")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.predict(TEXTS, max_new_tokens=4)
    kernels = {event.key for event in profile.key_averages() if "scaled_dot_product" in event.key}
    assert kernels
    assert not [name for name in kernels if "cudnn" in name]


def test_models_of_one_process_each_predict_in_their_own_precision():
    expected = OnDevice("text_classification", tiny_classifier(), "cpu").predict(TEXTS, logits=True)
    ways = {"auto": (TF32, 2e-2), "fp32": (FP32, 1e-4), "int8": (TF32, 2e-2), "bf16": (FP32, 0.2)}
    models = {each: OnDevice("text_classification", tiny_classifier(), "cuda", each) for each in ways}
    for precision, (allowed, tolerance) in ways.items():
        seen = switches_in(models[precision].engine.module.classifier)
        for ours, theirs in zip(models[precision].predict(TEXTS, logits=True), expected, strict=True):
            assert ours["logits"] == pytest.approx(theirs["logits"], abs=tolerance)
        assert (seen, switches()) == ({allowed}, FP32)


def test_rotary_positions_are_never_rounded():
    model = OnDevice("causal_lm", causal("llama"), "cuda", "auto")
    in_rotary, in_head = map(switches_in, (model.engine.module.model.rotary_emb, model.engine.module.lm_head))
    model.predict(TEXTS, max_new_tokens=2)
    assert (in_rotary, in_head) == ({FP32}, {TF32})


def test_a_users_module_multiplies_its_raw_features_exactly_and_its_failure_leaves_fp32():
    configure_gpu()
    module = torch.nn.Linear(256, 256, bias=False, device="cuda")
    torch.nn.init.eye_(module.weight)
    engine, seen = engine_for(module, "auto"), switches_in(module)
    days = torch.arange(256.0 * 256, device="cuda").view(256, 256)
    assert torch.equal(engine(days), days)
    with pytest.raises(RuntimeError):
        engine(days[:, :3])
    assert (seen, switches()) == ({(False, True)}, FP32)


@pytest.mark.parametrize(
    ("device", "precision", "allowed"),
    [("cuda", "auto", TF32), ("cuda", "fp32", FP32), ("cpu", "auto", FP32)],
)
def test_a_step_uses_tf32_in_both_passes_unless_fp32_was_asked_for(tmp_path, device, precision, allowed):
    configure_gpu()
    job = BareJob(tmp_path, tiny_encoder(), topic_rows(16), batch_size=8, precision=precision)
    replica = job.replica(device)
    seen = switches_in(head := replica.model.module.classifier)
    head.weight.register_hook(lambda _: seen.add(switches()))
    job.train(replica, 0, 2)
    # Validation, and the check of the stored model, come after the steps.
    assert (seen, switches()) == ({allowed}, FP32)
