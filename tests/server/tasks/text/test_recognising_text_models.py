import pytest

from sparkloom_protos.errors import PlanError
from sparkloom_server.tasks.registry import infer_task, kind_of


@pytest.mark.parametrize(
    ("architecture", "files", "kind"),
    [
        ("BertForSequenceClassification", [], "text_classification"),
        ("BertForSequenceClassification", ["modules.json"], "text_classification"),
        ("BertForTokenClassification", [], "token_classification"),
        ("GPT2LMHeadModel", [], "causal_lm"),
        ("LlamaForCausalLM", [], "causal_lm"),
        ("DistilBertForMaskedLM", [], "masked_lm"),
        ("T5ForConditionalGeneration", [], "seq2seq"),
        ("T5WithLMHeadModel", [], "seq2seq"),
        ("MarianMTModel", [], "seq2seq"),
        ("BertModel", [], "embedding"),
        ("MPNetForMaskedLM", ["modules.json"], "embedding"),
    ],
)
def test_the_task_follows_from_the_models_files(architecture, files, kind):
    two_parts = architecture.startswith(("T5", "Marian"))
    config = {"architectures": [architecture], "vocab_size": 9, "is_encoder_decoder": two_parts}
    assert kind_of(infer_task(config, files)) == kind


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"architectures": ["ViTModel"]},
        {"architectures": ["BertForMultipleChoice"], "vocab_size": 9},
        {"architectures": ["WhisperForAudioClassification"], "num_mel_bins": 80},
    ],
)
def test_a_model_for_none_of_the_tasks_needs_one_named(config):
    with pytest.raises(PlanError, match="Pass task="):
        infer_task(config, [])
