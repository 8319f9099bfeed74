"""Teaches SmolLM2 to describe a restaurant in a chat. The two workers exchange only LoRA adapters."""

import tempfile

from arguments import parse_arguments
from restaurants import FILES, read_restaurants

import sparkloom as sl


def as_chat(facts: str, description: str) -> dict:
    turns = {"system": "Describe the place.", "user": facts, "assistant": description}
    return {"chat": [{"role": role, "content": content} for role, content in turns.items()]}


arguments = parse_arguments(__doc__, data=FILES)
tables = read_restaurants(arguments.data, training=24, held_out=6)
training, held_out = (list(map(as_chat, table["mr"], table["ref"])) for table in tables)

loom = sl.connect(arguments.remote)
base = loom.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", task=sl.CausalLM(messages="chat"))
print("before:", base.evaluate(held_out))
job = loom.train(
    base,
    training,
    lora=sl.LoRA(r=8),
    epochs=1,
    batch_size=2,
    workers=2,
    optimizer=sl.AdamW(lr=3e-3),
    strategy=sl.FedAvg(sync_every=3),
)
model = job.wait()
print("after:", model.evaluate(held_out))
question = held_out[0]["chat"][:-1]
print(question[-1]["content"], model.generate([question], max_new_tokens=32))

with tempfile.TemporaryDirectory() as folder:
    size = (base.download(folder) / "model.safetensors").stat().st_size
moved = max(each["bytes_exchanged"] for each in job.history())
print(f"A worker sends {moved:,} bytes a round: {moved / size:.2%} of the model's {size:,}.")
