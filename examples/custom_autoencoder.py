"""Trains an autoencoder on MNIST without labels, then reads each digit's code and error from it."""

import numpy as np
import pyarrow as pa
from arguments import parse_arguments
from mnist_digits import FILES, read_digits

import sparkloom as sl


def make_autoencoder():
    from torch import nn

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 16))
            self.decoder = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 784), nn.Sigmoid())

        def forward(self, pixels):
            code = self.encoder(pixels)
            return {"code": code, "error": (self.decoder(code) - pixels).square().mean(dim=1)}

    return Autoencoder()


arguments = parse_arguments(__doc__, data=FILES)
pixels = read_digits(arguments.data)[0].reshape(-1, 784) / np.float32(255)
digits = pa.table({"pixels": list(pixels)})

loom = sl.connect(arguments.remote)
task = sl.CustomTask(
    model_fn=make_autoencoder,
    features="pixels",
    label=None,
    loss=lambda output, target: output["error"].mean(),
    output_schema="code array<float>, error float",
)
job = loom.train(
    None,
    digits[:8000],
    task=task,
    validation=digits[8000:],
    epochs=5,
    batch_size=32,
    workers=2,
    optimizer=sl.AdamW(lr=3e-3),
)
model = job.wait()
print("held-out loss:", [round(each["metrics"]["loss"], 4) for each in job.history() if each["metrics"]])
digit, noise = model.predict([pixels[8000], np.random.default_rng(0).random(784)])
print(f"error on a digit {digit['error']:.4f}, on noise {noise['error']:.4f}")
