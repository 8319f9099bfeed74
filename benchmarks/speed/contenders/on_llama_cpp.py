"""llama.cpp's server as conda-forge builds it, on loopback, in fp32 and with its prompt cache."""

import json
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import torch
import transformers

from benchmarks.speed import plain
from benchmarks.speed.work import CHAT_MODEL, PROMPT_NEW_TOKENS, WORKERS, Entry, measure

_HOME = Path(__file__).parents[3] / ".venv-llama"
_running = ExitStack()
_open = build_opener(ProxyHandler({})).open


def write_gguf(file):
    """conda-forge's package lacks llama.cpp's converter. Prompts and answers travel as token ids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    config, tokenizer = model.config, plain.tokenizer_of(CHAT_MODEL)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring values, where transformers rotates a head's two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def address(slots):
    if not _HOME.exists():
        channel = ["--override-channels", "--channel=conda-forge"]
        subprocess.run(
            ["micromamba", "create", "-qy", f"--prefix={_HOME}", *channel, "llama.cpp=*=cpu*"], check=True
        )
    file = Path(_running.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
    write_gguf(file)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        "--model",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--threads",
        WORKERS,
        "--parallel",
        slots,
    ]
    command = [_HOME / "bin" / "llama-server", *options, "--ctx-size", 1024 * slots]
    server = _running.enter_context(subprocess.Popen(list(map(str, command))))
    _running.callback(server.terminate)
    while server.poll() is None:
        with suppress(OSError), _open(f"http://127.0.0.1:{port}/health", timeout=5):
            return f"http://127.0.0.1:{port}"
        time.sleep(0.2)
    raise RuntimeError("llama-server ended before it was ready")


def answer(slots, chats):
    tokenizer, url = plain.tokenizer_of(CHAT_MODEL), f"{address(slots)}/completion"

    def ask(prompt):
        body = {"prompt": prompt, "n_predict": PROMPT_NEW_TOKENS, "temperature": 0, "return_tokens": True}
        with _open(Request(url, json.dumps(body).encode()), timeout=600) as reply:
            return tokenizer.decode(json.load(reply)["tokens"], skip_special_tokens=True)

    with ThreadPoolExecutor(slots) as pool:
        return list(
            pool.map(ask, tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False))
        )


if __name__ == "__main__":
    with _running:
        measure(
            [
                Entry("llama.cpp's server, 1 slot", "prompt", partial(answer, 1)),
                Entry("llama.cpp's server, 4 slots", "prompt", partial(answer, 4)),
            ]
        )
