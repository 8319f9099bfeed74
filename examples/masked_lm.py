"""Goes on pre-training a tiny BERT on WikiText-2, with masks drawn anew at each step."""

from arguments import parse_arguments
from wikitext import FILES, read_paragraphs

import sparkloom as sl

arguments = parse_arguments(__doc__, data=FILES)
held_out = read_paragraphs(arguments.data / "test.txt")[::20]

loom = sl.connect(arguments.remote)
base = loom.pretrained("google/bert_uncased_L-2_H-128_A-2", task=sl.MaskedLM(packing=True, max_length=128))
print("before:", base.evaluate(held_out))
job = loom.train(
    base,
    read_paragraphs(arguments.data / "valid.txt"),
    max_steps=40,
    batch_size=16,
    optimizer=sl.AdamW(lr=5e-4),
)
model = job.wait()
print("after:", model.evaluate(held_out))
print(model.predict(["The album was [MASK] in 1999."]))
