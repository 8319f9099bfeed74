import pyarrow as pa
import pytest
import torch

from sparkloom import CausalLM, MaskedLM, Seq2Seq, TextClassification, TokenClassification
from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.tasks.text import forward as forward_module
from tests.server.tasks.by_hand import as_pretrained
from tests.server.tasks.text.text_models import causal, encoder_decoder, masked, tagger, tiny, word_pieces

IDS = [[2, 9, 3], [2, 7, 8, 9, 3, 0], [5]]
MASKS = [[1, 1, 1], [1, 1, 1, 1, 1, 0], [1]]


def classifier():
    return tiny("bert", "AutoModelForSequenceClassification", word_pieces)


@torch.inference_mode()
def forward(loaded, options=None, **columns):
    predictor = loaded[0].logits_predictor(InferenceOptions(**options or {}))
    logits = predictor.run(TorchEngine(loaded[1]), pa.table(columns))
    assert logits.type == predictor.output_type
    return [torch.tensor(row) for row in logits.to_pylist()]


@pytest.mark.parametrize(
    ("task", "folder"),
    [(TextClassification, classifier), (TokenClassification, tagger), (CausalLM, causal), (MaskedLM, masked)],
)
def test_logits_equal_those_of_each_row_alone(task, folder):
    loaded = as_pretrained(task(), folder())
    for columns in ({"input_ids": IDS, "attention_mask": MASKS}, {"input_ids": IDS}):
        rows = [{name: torch.tensor([column[n]]) for name, column in columns.items()} for n in range(3)]
        expected = [loaded[1](**row).logits[0] for row in rows]
        torch.testing.assert_close(forward(loaded, **columns), expected)


def test_an_encoder_decoder_gives_the_logits_of_its_first_token():
    loaded = as_pretrained(Seq2Seq(), encoder_decoder())
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    expected = [loaded[1].generate(torch.tensor([ids]), **options).logits[0][0] for ids in IDS[::2]]
    torch.testing.assert_close(forward(loaded, input_ids=IDS[::2]), expected)


def test_too_many_logits_are_refused_unless_few_are_kept(monkeypatch):
    loaded = as_pretrained(CausalLM(), causal())
    last_two = [logits[-2:] for logits in forward(loaded, input_ids=IDS)]
    monkeypatch.setattr(forward_module, "_MOST_LOGITS", 257 * 5)
    with pytest.raises(DataError, match="logits_to_keep=1"):
        forward(loaded, input_ids=IDS)
    torch.testing.assert_close(forward(loaded, {"logits_to_keep": 2}, input_ids=IDS), last_two)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": ["ab"]}, "not arrays of integers"),
        ({"input_ids": [[1, None]]}, "holds a null"),
        ({"input_ids": [[1], []]}, "is empty"),
        ({"input_ids": [[-100]]}, "holds -100"),
        ({"input_ids": [[257]]}, "only 0 to 256"),
        ({"input_ids": [[1] * 65]}, "at most 64"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "not as long"),
    ],
)
def test_ids_that_the_model_cannot_read_are_refused(columns, message):
    with pytest.raises(DataError, match=message):
        forward(as_pretrained(CausalLM(), causal()), **columns)
