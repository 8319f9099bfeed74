"""Trains your own convolutional network on MNIST, from a client that has no torch."""

import numpy as np
import pyarrow as pa
from arguments import parse_arguments
from mnist_digits import FILES, read_digits

import sparkloom as sl


def make_cnn():
    # Imported here because only executors run this function.
    from torch import nn

    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 16, 5), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )


arguments = parse_arguments(__doc__, data=FILES)
images, labels = read_digits(arguments.data)
pixels = images.reshape(-1, 784) / np.float32(255)
digits = pa.table({"pixels": list(pixels), "label": labels})

loom = sl.connect(arguments.remote)
job = loom.train(
    None,
    digits[:8000],
    task=sl.CustomTask(model_fn=make_cnn, features="pixels", loss="cross_entropy"),
    epochs=3,
    batch_size=32,
    workers=2,
    optimizer=sl.AdamW(lr=3e-3),
)
model = job.wait()
print(model.evaluate(digits[8000:]))
print(model.predict(list(pixels[8000:8003])), "should be", labels[8000:8003])
