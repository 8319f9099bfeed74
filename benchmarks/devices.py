"""A worker's speed on one device, beside plain transformers. Run: python -m benchmarks.devices

It needs no Spark and no network: the models are built from configs. A row that fails does not stop the rest.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch

from benchmarks.bare_job import BareJob
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.executor.device import claim_device
from sparkloom_server.store.store import Store
from tests.devices.simulator import is_simulated
from tests.devices.whole_job import on_cpu, on_gpu, predict, pretrained
from tests.server.tasks.text.text_models import WORDS, word_pieces

# After the server's modules, which keep it from fetching kernels for the plain loops too.
import transformers  # isort: skip

BATCH, WORDS_A_ROW, NEW_TOKENS, TURNS = 32, 60, 32, 3
# BERT's base size and about that of SmolLM2-360M, or toys where a CPU computes.
LLAMA = {"hidden_size": 960, "num_hidden_layers": 32, "num_attention_heads": 15, "intermediate_size": 2560}
TOY = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
Works = tuple[int, Callable[[], object], Callable[[], object]]


class Bench:
    """Each of its works gives its number of rows, Sparkloom's way and the plain one."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device, self._store = folder, device, Store(str(folder / "store"))
        self._is_toy, chance = device.type == "cpu" or is_simulated(), random.Random(0)
        self._tokenizer = word_pieces()
        torch.manual_seed(0)
        count = BATCH * (4 if self._is_toy else 50)
        self._texts = [" ".join(chance.choices(WORDS, k=WORDS_A_ROW)) for _ in range(count)]
        config = transformers.BertConfig(vocab_size=len(self._tokenizer), **(TOY if self._is_toy else {}))
        self._bert = self._saved("bert", transformers.BertForSequenceClassification(config))

    def train(self, precision: str) -> Works:
        rows = [{"text": text, "label": "ab"[number % 2]} for number, text in enumerate(self._texts)]
        options = {"epochs": 1, "batch_size": BATCH, "optimizer": {"adamw": {"lr": 1e-5}}}
        job = BareJob(self._folder / precision, self._bert, rows, precision=precision, **options)
        replica, device = job.replica(self._device), self._device
        model = transformers.AutoModelForSequenceClassification.from_pretrained(self._bert).to(device).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        batches = [dict(self._tokens(start, BATCH)) for start in range(0, len(rows), BATCH)]

        def plain() -> None:
            for batch in batches:
                inputs = {name: tensor.to(device) for name, tensor in batch.items()}
                with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
                    loss = model(**inputs, labels=torch.arange(BATCH, device=device) % 2).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

        return len(rows), partial(job.train, replica), plain

    def score(self, precision: str) -> Works:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(self._bert).to(self._device)

        @torch.inference_mode()
        def plain() -> None:
            for start in range(0, len(self._texts), BATCH):
                model(**self._tokens(start, BATCH).to(self._device)).logits.argmax(-1).tolist()

        ours = self._predicting(Task(text_classification={}), self._bert, self._texts, precision=precision)
        return len(self._texts), ours, plain

    def generate(self, **options: object) -> Works:
        """Prompts that share their first half, in one batch, with no token that ends an answer early."""
        sizes = (
            {**TOY, "vocab_size": len(self._tokenizer)} if self._is_toy else {**LLAMA, "vocab_size": 49152}
        )
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**sizes, eos_token_id=None, pad_token_id=0),
            dtype=torch.float32 if self._is_toy else torch.bfloat16,
        )
        folder, options = self._saved("llama", model), {"max_new_tokens": NEW_TOKENS, **options}
        prompts = [f"{self._texts[0]} {text}" for text in self._texts[: 16 if self._is_toy else 256]]
        model.to(self._device).eval()

        def plain() -> None:
            inputs = self._tokenizer(prompts, return_tensors="pt", return_token_type_ids=False)
            self._tokenizer.batch_decode(model.generate(**inputs.to(self._device), **options).tolist())

        return len(prompts), self._predicting(Task(causal_lm={}), folder, prompts, **options), plain

    def rounding(self, precision: str) -> float:
        """How far the logits are from those of plain transformers in float64, relative to their size."""
        texts, kind = self._texts[: 4 * BATCH], transformers.AutoModelForSequenceClassification
        model = kind.from_pretrained(self._bert, dtype=torch.float64).to(self._device)
        with torch.inference_mode():
            exact = model(**self._tokens(0, len(texts)).to(self._device)).logits.cpu()
        ours = self._predicting(
            Task(text_classification={}), self._bert, texts, precision=precision, logits=True
        )
        return ((torch.tensor([row["logits"] for row in ours()]) - exact).norm() / exact.norm()).item()

    def _predicting(self, task: Task, folder: Path, texts: list[str], **options: object) -> Callable:
        spec = pretrained(self._store, task, folder)
        return partial(predict, self._store, spec, pa.table({"text": texts}), **options)

    def _tokens(self, start: int, count: int) -> transformers.BatchEncoding:
        return self._tokenizer(self._texts[start : start + count], padding=True, return_tensors="pt")

    def _saved(self, name: str, model: transformers.PreTrainedModel) -> Path:
        for part in (model, self._tokenizer):
            part.save_pretrained(self._folder / name)
        return self._folder / name


def rows_a_second(work: Callable[[], object], rows: int, device: torch.device) -> float:
    def timed() -> float:
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    timed()
    return rows / statistics.median(timed() for _ in range(TURNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    wants_gpu, failed = parser.parse_args().device == "cuda", False
    if wants_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Install a CUDA build of torch, or pass --device cpu.")
    with tempfile.TemporaryDirectory() as folder, on_gpu() if wants_gpu else on_cpu():
        bench = Bench(Path(folder), device := claim_device())
        works = {
            "Train, by default": partial(bench.train, "auto"),
            "Train, bf16": partial(bench.train, "bf16"),
            "Score, by default": partial(bench.score, "auto"),
            "Score, fp32": partial(bench.score, "fp32"),
            "Generate": bench.generate,
            "Generate, with a repetition penalty": partial(bench.generate, repetition_penalty=1.2),
        }
        name = torch.cuda.get_device_name() if wants_gpu else "CPU"
        print(f"{name}, with torch {torch.__version__} and transformers {transformers.__version__}\n")
        print("| Work | Sparkloom, rows a second | Plain transformers | Ratio |\n|---|---|---|---|")
        for name, prepare in works.items():
            try:
                rows, *ways = prepare()
                ours, plain = (rows_a_second(way, rows, device) for way in ways)
                print(f"| {name} | {ours:,.0f} | {plain:,.0f} | {ours / plain:.2f} |", flush=True)
            except Exception as error:
                traceback.print_exc()
                print(f"| {name} | Failed: {type(error).__name__} | | |", flush=True)
                failed = True
        print("\n| Precision | Error of the logits |\n|---|---|")
        for precision in ("fp32", "auto", "bf16"):
            print(f"| {precision} | {bench.rounding(precision):.1e} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
