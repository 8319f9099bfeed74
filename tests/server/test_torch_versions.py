"""torch's private names are all in one file, and with each of them missing the results are the same."""

import ast
import os
import re
import socket
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers

import sparkloom_server
from sparkloom_server import torch_versions
from sparkloom_server.executor.device import has_instructions_for
from sparkloom_server.inference.engines.int8 import quantize_linear_layers
from sparkloom_server.inference.engines.onednn import speed_up_wide_layers
from sparkloom_server.inference.loaded import engine_for
from sparkloom_server.models.arithmetic import fast_kernels, fp32_arithmetic
from sparkloom_server.models.batch_norm import has_batch_norm, tolerate_one_row
from sparkloom_server.models.paging import Paging
from tests.server.inference.engines.test_prefix_cache import PROMPTS, tokens
from tests.server.lacking import without
from tests.server.tasks.text.prompts.asking import chat_model
from tests.server.tasks.text.text_models import causal

CPU, IDS = torch.device("cpu"), torch.arange(1, 25).view(2, 12)


def llama(dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(causal("llama"), dtype=dtype)


def generating_after_a_shared_prefix():
    loaded = chat_model()
    return tokens(loaded, PROMPTS, engine=engine_for(loaded[1], "fp32"))


def a_step_in(dtype):
    model = llama(dtype)
    with fast_kernels(CPU, dtype):
        output = model(IDS, labels=IDS)
        output.loss.backward()
    return output.logits, [each.grad for each in model.parameters()]


def a_step_in_fp16():
    return a_step_in(torch.float16)


def a_step_in_bf16():
    assert has_instructions_for(CPU, torch.bfloat16) in (True, False)
    return a_step_in(torch.bfloat16)


def a_step_after_preloading():
    torch_versions.preload_for_optimizers()
    weight = torch.ones(3, requires_grad=True)
    weight.square().sum().backward()
    torch.optim.AdamW([weight]).step()
    return weight


def fp32_arithmetic_on_16_bit_weights():
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    t5 = transformers.T5Config(vocab_size=32, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    cases = [
        (llama(torch.bfloat16), {"input_ids": IDS}),
        (transformers.BertModel(transformers.BertConfig(vocab_size=32, **small)), {"input_ids": IDS}),
        (transformers.T5Model(t5), {"input_ids": IDS, "decoder_input_ids": IDS}),
        (transformers.ResNetModel(resnet), {"pixel_values": torch.randn(1, 3, 32, 32)}),
    ]
    models = [(model.bfloat16().eval(), inputs) for model, inputs in cases]
    with torch.no_grad(), fp32_arithmetic():
        return [model(**inputs)[0] for model, inputs in models]


def converting_weights_on_disk():
    weight = torch.randn(512, 512).bfloat16()
    with Paging(spill=True):
        return torch.cat([weight.float(), weight.float()]).sum(0)


def batch_norm_of_one_row():
    layers = [torch.nn.BatchNorm1d(4), torch.nn.BatchNorm2d(4), torch.nn.SyncBatchNorm(4), torch.nn.ReLU()]
    tolerate_one_row(layers[0])
    return list(map(has_batch_norm, layers)), layers[0](torch.randn(1, 4))


def the_rows_of_a_sparse_gradient():
    table = torch.nn.Embedding(9, 2, sparse=True)
    table(torch.tensor([7, 2, 7, 4])).sum().backward()
    return torch_versions.used_rows(table.weight.grad).unique()


def leaving_a_group_and_joining_the_next():
    sums = []
    for number in (1.0, 2.0):
        with patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(total := torch.tensor(number))
        torch_versions.abort_process_groups()
        sums.append((total, dist.is_initialized()))
    return sums


def a_layer(inputs, outputs, prepare):
    layer = torch.nn.Linear(inputs, outputs)
    prepare(layer)
    with torch.inference_mode():
        return layer(torch.randn(2, 3, inputs))


def an_int8_layer():
    return a_layer(256, 300, quantize_linear_layers)


def a_vocabularys_logits():
    return a_layer(8, 20_000, speed_up_wide_layers)


# For each name, the work that uses it.
CASES = {
    "abort_groups": [leaving_a_group_and_joining_the_next],
    "batch_norm": [batch_norm_of_one_row],
    "conversion": [converting_weights_on_disk],
    "cpu_attention": [generating_after_a_shared_prefix, a_step_in_fp16],
    "cpu_attention_backward": [a_step_in_fp16],
    "dispatch_mode": [a_step_in_fp16, fp32_arithmetic_on_16_bit_weights, converting_weights_on_disk],
    "dynamo": [a_step_after_preloading],
    "sparse_indices": [the_rows_of_a_sparse_gradient],
    "onednn_has_bf16": [a_step_in_bf16],
    "onednn_int8_linear": [an_int8_layer],
    "onednn_int8_pack": [an_int8_layer],
    "onednn_linear": [a_vocabularys_logits],
}
# In tests/devices/test_shared_prefix.py.
CASES_ON_A_GPU = {"cuda_attention"}
# Its masks differ, so tests/server/training/test_dropout.py has its case.
CASES_OF_CHANCE = {"redispatch"}
# Sums in another order round otherwise.
TOLERANCES = {a_step_in_fp16: 0.02, a_step_in_bf16: 0.08}


def test_each_name_has_a_case():
    assert CASES.keys() | CASES_ON_A_GPU | CASES_OF_CHANCE == torch_versions.NAMES.keys()


@pytest.mark.parametrize("name", torch_versions.NAMES)
def test_the_torch_that_we_pin_has_each_name(name):
    """Or a misspelt one would only make us slow."""
    pins = (Path(__file__).parents[2] / "constraints.txt").read_text().split()
    if (
        f"torch=={torch.__version__.partition('+')[0]}" not in pins
        or not torch.backends.mkldnn.is_available()
    ):
        pytest.skip("another torch may lack it")
    assert torch_versions.find(name)


@pytest.mark.parametrize(("name", "work"), [(name, work) for name in CASES for work in CASES[name]])
def test_without_a_name_the_results_are_the_same(name, work):
    # The tiny models are made on first use, with seeds of their own.
    causal("llama"), torch.manual_seed(0)
    usual = work()
    with without(name):
        torch.manual_seed(0)
        found = work()
    torch.testing.assert_close(found, usual, atol=TOLERANCES.get(work, 2e-5), rtol=0)


def test_buffers_are_left_alone_under_either_name_of_the_argument():
    def as_in_2_11(module, broadcast_buffers=True):
        pass

    assert torch_versions.without_buffer_syncs(as_in_2_11) == {"broadcast_buffers": False}
    newest = torch_versions.without_buffer_syncs(torch.nn.parallel.DistributedDataParallel)
    assert newest == {"forward_sync_buffers": False}


# Private attributes of other libraries. Any that is not listed is taken for torch's.
NOT_TORCHS = {
    *("_exit", "_current_frames", "_replace", "_asdict", "_fields"),
    # Our own, set on a copy of a task
    "_other_lengths",
    # pyspark
    *("_explain_string", "_plan", "_to_table", "_create_batch", "_on_exit"),
    # transformers and sentence-transformers
    *("_attn_implementation", "_name_or_path", "_supports_default_dynamic_cache"),
    *("_exclude_prompt_from_mask", "_ENCODER_ONLY_MODELS", "_load_config", "_load_model"),
    # tokenizers
    "_resize_cache",
    # sacrebleu
    *("_extract_corpus_statistics", "_compute_score_from_stats"),
}
BY_NAME = ("getattr", "hasattr", "setattr", "patch.object")
PRIVATE = re.compile(r"(^|[.:])_(?!_)")


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    own = {each.name for each in nodes if isinstance(each, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', None) or ''}.{each.name}".lstrip(".") for each in node.names]
            yield from (path for path in paths if path.startswith("torch") and PRIVATE.search(path))
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            is_ours = owner in ("self", "cls", "super()") or node.attr in own
            if PRIVATE.match(node.attr) and not is_ours and node.attr not in NOT_TORCHS:
                yield node.attr
            if owner == "torch.ops" and node.attr != "aten":
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in BY_NAME:
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and PRIVATE.match(name) and name not in NOT_TORCHS:
                yield name
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch[\w.:]*[.:]_[\w.:]+", str(node.value)):
            yield node.value


def test_no_other_file_uses_a_private_name_of_torch():
    root = Path(sparkloom_server.__file__).parent
    files = [each for each in root.rglob("*.py") if each.name != "torch_versions.py"]
    found = {str(file.relative_to(root)): list(private_names(file.read_text())) for file in files}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_leaves",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "torch.cpu._is_avx2_supported()",
        "torch.ops.onednn.qlinear_prepack(weight, None)",
        "aten._to_copy",
        "self.module._parameters",
        "getattr(module, '_is_fsdp_managed_module', False)",
        "importlib.import_module('torch._dynamo')",
    ],
)
def test_each_way_to_a_private_name_is_noticed(line):
    assert list(private_names(line))
