"""A job's peak on a GPU, beside the memory plan's estimate. Run: python -m benchmarks.device_memory

It needs no Spark and no network: the models are built from configs. Each job has a process of its own.
"""

import argparse
import random
import sys
import tempfile
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from benchmarks.devices import LLAMA
from sparkloom_server.coordinator.catalog.outline import Outline
from sparkloom_server.coordinator.memory.estimate import Estimate
from sparkloom_server.coordinator.training.memory_planning import demand_of
from sparkloom_server.executor.allocator import release_dropped_models
from sparkloom_server.models.batching import TOKENS_PER_BATCH
from tests.devices import forking
from tests.devices.simulator import is_simulated
from tests.devices.whole_job import WholeJob, on_gpu
from tests.server.tasks.cases import Case
from tests.server.tasks.text.text_models import WORDS, whole_words

import transformers  # isort: skip

STEPS = 3
T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 1}
QWEN = {"hidden_size": 1024, "num_hidden_layers": 28, "intermediate_size": 3072, "num_attention_heads": 16}
GEMMA = {"hidden_size": 640, "num_hidden_layers": 18, "intermediate_size": 2048, "num_attention_heads": 4}
TIED_IN_16_BITS = {"tie_word_embeddings": True, "dtype": "bfloat16"}
# The sizes of BERT base, ModernBERT base, GPT-2, T5 base, SmolLM2-360M, Qwen3-0.6B and Gemma 3 270M.
MODELS = {
    "BERT": ("bert", "AutoModel", {}),
    "ModernBERT": ("modernbert", "AutoModel", {}),
    "GPT-2": ("gpt2", "AutoModelForCausalLM", {}),
    "T5": ("t5", "AutoModelForSeq2SeqLM", T5),
    "Llama": (
        "llama",
        "AutoModelForCausalLM",
        LLAMA | TIED_IN_16_BITS | {"num_key_value_heads": 5, "vocab_size": 49152},
    ),
    "Qwen3": ("qwen3", "AutoModelForCausalLM", QWEN | TIED_IN_16_BITS | {"num_key_value_heads": 8}),
    "Gemma 3": ("gemma3_text", "AutoModelForCausalLM", GEMMA | TIED_IN_16_BITS | {"num_key_value_heads": 1}),
}
FIELDS = {
    "text-classification": {"text": "first", "label": "label"},
    "embedding": {"text": "first", "text_pair": "second"},
    "causal-lm": {"text": "first"},
    "seq2seq": {"text": "first", "label": "second"},
    "preference": {"prompt": "label", "chosen": "first", "rejected": "second"},
}
LORA, ALL_LINEAR = {"lora": {"r": 8}}, {"lora": {"r": 8, "target_modules": ["all-linear"]}}
CHECKPOINTS, BF16 = {"gradient_checkpointing": True}, {"precision": "bf16"}


@dataclass(frozen=True)
class Job:
    model: str
    task: str
    rows: int
    tokens: int
    options: dict = field(default_factory=dict)


JOBS = {
    "BERT": Job("BERT", "text-classification", 32, 512),
    "BERT, short texts": Job("BERT", "text-classification", 32, 64),
    "BERT in bf16": Job("BERT", "text-classification", 32, 512, BF16),
    "BERT, embeddings": Job("BERT", "embedding", 64, 128),
    "ModernBERT": Job("ModernBERT", "text-classification", 16, 512),
    "GPT-2": Job("GPT-2", "causal-lm", 8, 1024),
    "GPT-2, short texts": Job("GPT-2", "causal-lm", 64, 128),
    "T5": Job("T5", "seq2seq", 8, 256),
    "Llama": Job("Llama", "causal-lm", 8, 1024),
    "Llama with checkpointing": Job("Llama", "causal-lm", 8, 1024, CHECKPOINTS),
    "Llama, LoRA": Job("Llama", "causal-lm", 8, 1024, LORA),
    "Llama, LoRA, one short text": Job("Llama", "causal-lm", 1, 128, LORA),
    "Llama, LoRA on all layers": Job("Llama", "causal-lm", 8, 1024, ALL_LINEAR),
    "Llama, LoRA on int8": Job("Llama", "causal-lm", 8, 1024, LORA | {"precision": "int8"}),
    "Llama, QLoRA with checkpointing": Job(
        "Llama", "causal-lm", 8, 1024, ALL_LINEAR | CHECKPOINTS | {"precision": "int4"}
    ),
    "Llama, DPO with LoRA": Job("Llama", "preference", 8, 512, LORA),
    "Qwen3, LoRA on all layers": Job("Qwen3", "causal-lm", 4, 1024, ALL_LINEAR),
    "Qwen3": Job("Qwen3", "causal-lm", 2, 1024),
    "Gemma 3": Job("Gemma 3", "causal-lm", 4, 1024),
}


def save_model(name: str, folder: Path) -> None:
    (model_type, auto_class, settings), tokenizer = MODELS[name], whole_words()
    tokenizer.model_max_length = 1024
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = transformers.AutoConfig.for_model(model_type, **settings, **ids)
    with torch.device("cuda"):
        model = getattr(transformers, auto_class).from_config(config)
    for part in (model, tokenizer):
        part.save_pretrained(folder)


def rows_of(job: Job, seed: int) -> list[dict]:
    """Of nearly one length, so that batches have padding."""
    chance = random.Random(seed)

    def text() -> str:
        return " ".join(chance.choices(WORDS, k=job.tokens - chance.randint(6, 9)))

    # Enough to fill a pass of validation.
    count = max(TOKENS_PER_BATCH["cuda"] // job.tokens + 8, STEPS * job.rows)
    return [{"first": text(), "second": text(), "label": "ab"[number % 2]} for number in range(count)]


def measure(job: Job) -> tuple[int, int, int]:
    """The estimate, and the most bytes that tensors took and that torch held, also in validation."""
    with tempfile.TemporaryDirectory() as name, on_gpu():
        base = Path(name, "base")
        fields = FIELDS[job.task] | {"max_length": job.tokens}
        case = Case(job.task, fields, lambda: base, lambda _, seed: rows_of(job, seed), None, set())
        save_model(job.model, base)
        release_dropped_models()
        torch.cuda.reset_peak_memory_stats()
        usual = {"precision": "auto", "optimizer": {"adamw": {"lr": 1e-5}}, "strategy": None}
        whole = WholeJob(
            Path(name, "store"), case, max_steps=STEPS, batch_size=job.rows, **usual | job.options
        )
        whole.train(whole.start)
        run, gpu_bytes = whole.run, torch.cuda.get_device_properties().total_memory
        demand = demand_of(run.model_spec, Outline.in_store(whole.store, run.model_spec.files), whole.longest)
        estimate = Estimate(replace(demand, trained_values=whole.trained, gpu_bytes=gpu_bytes), run.settings)
        return estimate.peak, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def row_of(name: str) -> str:
    job = JOBS[name]
    try:
        estimate, used, held = measure(job)
    except Exception as error:
        traceback.print_exc()
        return f"| {name} | Failed: {type(error).__name__} | | | | |"
    sizes = " | ".join(f"{each / 1e9:.2f}" for each in (used, held, estimate))
    return f"| {name} | {job.rows} x {job.tokens} | {sizes} | {estimate / used:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help="their names, or else all")
    parser.add_argument("--together", type=int, default=1, help="jobs at a time, of up to 20 GB each")
    arguments, failed = parser.parse_args(), False
    if not torch.cuda.is_available() or is_simulated():
        parser.error("This needs a real GPU, and a CUDA build of torch.")
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"There is no job {unknown.pop()!r}. Choose from: {'; '.join(JOBS)}")
    print(
        "| Job | Batch | Tensors, GB | Held by torch | Estimate | Estimate / tensors |\n" + "|---" * 6 + "|"
    )
    with forking.context.Pool(arguments.together, maxtasksperchild=1) as pool:
        for row in pool.imap(row_of, arguments.jobs):
            print(row, flush=True)
            failed |= "Failed" in row
    sys.exit(failed)


if __name__ == "__main__":
    main()
