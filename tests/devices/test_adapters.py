"""Adapters that share a base on a GPU."""

from dataclasses import replace

import pytest
import torch

from sparkloom_server.executor import model_cache
from tests.devices.whole_job import on_cpu, on_gpu
from tests.server.inference.adapted import Base
from tests.server.tasks.cases import CASES
from tests.server.tasks.text.text_models import causal, roberta_bytes

pytestmark = pytest.mark.gpu


@torch.no_grad()
def logits(model):
    engine = model.load()[1]
    return engine(input_ids=torch.tensor([[5, 9, 20]], device=engine.device)).logits.cpu()


def test_adapters_and_their_base_hold_its_weights_once_on_the_gpu(tmp_path):
    base = Base(tmp_path, replace(CASES["causal-lm"], model=lambda: causal("llama", roberta_bytes)))
    models = [base.adapter("fp32"), base.adapter("fp32", modules_to_save=["lm_head"]), base.itself("fp32")]
    with on_cpu():
        expected = [logits(each) for each in models]
    with on_gpu():
        torch.testing.assert_close([logits(each) for each in 2 * models], 2 * expected, atol=1e-3, rtol=1e-3)
        [embeddings] = {each.load()[1].module.get_input_embeddings().weight for each in models}
        assert embeddings.is_cuda
        model_cache.drop(model_cache.loaded_keys())
