"""Teaches T5 to describe a restaurant from a list of facts."""

from arguments import parse_arguments
from restaurants import FILES, read_restaurants

import sparkloom as sl

arguments = parse_arguments(__doc__, data=FILES)
training, held_out = read_restaurants(arguments.data, training=64, held_out=16)

loom = sl.connect(arguments.remote)
base = loom.pretrained("google-t5/t5-small", task=sl.Seq2Seq(text="mr", label="ref", prefix="describe: "))
print("before:", base.evaluate(held_out))
model = loom.train(base, training, epochs=1, batch_size=4, optimizer=sl.AdamW(lr=1e-3)).wait()
print("after:", model.evaluate(held_out))
print(held_out["mr"].iloc[0], model.generate(held_out["mr"][:1], max_new_tokens=32))
