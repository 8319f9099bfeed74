"""ONNX Runtime, OpenVINO and sentence-transformers without Spark, in two one-thread processes."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import data_sets
from benchmarks.speed import plain
from benchmarks.speed.contenders.bare import in_halves
from benchmarks.speed.work import BATCH, EMBEDDER, SENTIMENT, WORKERS, Entry, measure
from sparkloom_server.inference.engines.openvino_engine import import_openvino

_MODELS = {"score": (SENTIMENT, "AutoModelForSequenceClassification"), "embed": (EMBEDDER, "AutoModel")}
_INPUTS = ["input_ids", "attention_mask"]
# As in the embedder's own settings.
_MOST_TOKENS = {"score": 512, "embed": 256}
_CALIBRATION_ROWS = 128
_scratch = tempfile.TemporaryDirectory()


class Whole(torch.nn.Module):
    def __init__(self, work):
        super().__init__()
        self.model, self.pools = plain.loaded(*_MODELS[work]), work == "embed"
        ids = plain.tokenizer_of(_MODELS[work][0])(["a b c d", "e", "f g"], padding=True, return_tensors="pt")
        self.example = tuple(ids[name] for name in _INPUTS)

    def forward(self, input_ids, attention_mask):
        output, mask = (
            self.model(input_ids=input_ids, attention_mask=attention_mask)[0],
            attention_mask[..., None],
        )
        return torch.nn.functional.normalize((output * mask).sum(1)) if self.pools else output


@cache
def onnx_file(work):
    module, file = Whole(work).eval(), Path(_scratch.name, f"{work}.onnx")
    shapes = ({0: "batch", 1: "tokens"},) * 2
    torch.onnx.export(module, module.example, input_names=_INPUTS, dynamic_shapes=shapes, verbose=False).save(
        file
    )
    return file


@cache
def onnx_runtime(work, precision):
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    file = onnx_file(work)
    if precision == "int8":
        model, file = onnx.load(file), file.with_suffix(".int8")
        # The quantizer's own shape inference disagrees with the exporter's.
        del model.graph.value_info[:]
        # Without VNNI, its docs advise 7 bits, or sums saturate.
        reduced = not torch.cpu.get_capabilities().get("avx512_vnni")
        quantize_dynamic(model, file, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=reduced)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    return lambda inputs: session.run(None, inputs)[0]


def calibrated(model, work, data):
    # After import_openvino, which keeps nncf from sending usage statistics too.
    import nncf

    tokenizer, rows = plain.tokenizer_of(_MODELS[work][0]), data_sets.ag_news(data)[-_CALIBRATION_ROWS:]
    ids = [tokenizer([row["text"]], return_tensors="np") for row in rows]
    examples = nncf.Dataset([[each[name] for name in _INPUTS] for each in ids])
    return nncf.quantize(model, examples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows))


@cache
def openvino(work, precision, data=None):
    library, module = import_openvino(), Whole(work).eval()
    with torch.no_grad():
        model = library.convert_model(module, example_input=module.example)
    if precision == "int8":
        model = calibrated(model, work, data)
    hint = "bf16" if precision == "bf16" else "f32"
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": hint, "ENABLE_CPU_PINNING": False}
    compiled = library.Core().compile_model(model, "CPU", settings)
    return lambda inputs: compiled([inputs[name] for name in _INPUTS])[0]


def run(engine, work, precision, texts):
    tokenizer, model = plain.tokenizer_of(_MODELS[work][0]), engine(work, precision)
    ids = tokenizer(texts, truncation=True, max_length=_MOST_TOKENS[work])["input_ids"]
    batches = plain.by_length(ids, BATCH)
    padded = (plain.padded(tokenizer, ids, rows) for rows in batches)
    outputs = np.concatenate([model({name: each[name].numpy() for name in _INPUTS}) for each in padded])
    outputs = outputs[np.argsort(np.concatenate(batches))]
    return (outputs.argmax(1) if work == "score" else outputs).tolist()


@cache
def sentence_transformer():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, device="cpu")


def encode(texts):
    return sentence_transformer().encode(texts, batch_size=BATCH).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path)
    context = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) for _ in range(WORKERS)]
    ways = [
        ("ONNX Runtime", onnx_runtime, "fp32"),
        ("ONNX Runtime", onnx_runtime, "int8"),
        ("OpenVINO", openvino, "fp32"),
        ("OpenVINO", partial(openvino, data=parser.parse_known_args()[0].data), "int8"),
    ]
    # Without the instructions, OpenVINO computes in fp32 whatever it is told.
    ways += [("OpenVINO", openvino, "bf16")] * plain.HAS_BF16
    entries = [
        Entry(f"{name}, {precision}", work, partial(in_halves, pools, partial(run, engine, work, precision)))
        for work in _MODELS
        for name, engine, precision in ways
    ]
    measure([*entries, Entry("sentence-transformers", "embed", partial(in_halves, pools, encode))])
