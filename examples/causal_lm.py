"""Adapts DistilGPT2 to WikiText-2, on paragraphs packed into blocks."""

from arguments import parse_arguments
from wikitext import FILES, read_paragraphs

import sparkloom as sl

arguments = parse_arguments(__doc__, data=FILES)
held_out = read_paragraphs(arguments.data / "test.txt")[::400]

loom = sl.connect(arguments.remote)
base = loom.pretrained("distilbert/distilgpt2", task=sl.CausalLM(packing=True, max_length=128))
print("before:", base.evaluate(held_out))
job = loom.train(
    base,
    read_paragraphs(arguments.data / "valid.txt"),
    max_steps=8,
    batch_size=2,
    optimizer=sl.AdamW(lr=1e-4),
)
model = job.wait()
print("after:", model.evaluate(held_out))
print(model.generate(["The lobster is"], max_new_tokens=20, do_sample=True, seed=0))
