"""Fine-tunes ResNet-50 on 1,000 MNIST digits, from a folder with a sub-folder per class. Needs Pillow."""

import tempfile
from pathlib import Path

from arguments import parse_arguments
from mnist_digits import FILES, read_digits
from PIL import Image

import sparkloom as sl

arguments = parse_arguments(__doc__, data=FILES)
images, labels = read_digits(arguments.data)

with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    for split, rows in {"train": range(1000), "test": range(8000, 8300)}.items():
        for row in rows:
            folder = root / split / str(labels[row])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[row]).save(folder / f"{row}.png")

    loom = sl.connect(arguments.remote)
    job = loom.train(
        "microsoft/resnet-50",
        root / "train",
        task=sl.ImageClassification(image_size=48),
        epochs=2,
        batch_size=16,
        workers=2,
        optimizer=sl.AdamW(lr=1e-3),
    )
    model = job.wait()
    print(model.evaluate(sl.image_folder(root / "test")))
    print(model.predict([Image.fromarray(images[8000])]), "should be", labels[8000])
