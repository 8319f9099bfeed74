import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from sparkloom.data.media import image_bytes
from sparkloom_server.tasks.vision.image_decoding import CORRUPT, OVERSIZED, UnusableImage, open_image
from tests.server.tasks.vision.pictures import file_of, noise, opened

ORIENTATION = 0x0112


def palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 30, 60])
    return image


def png_that_claims(width, height):
    file = bytearray(file_of(Image.new("L", (8, 8))))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def problem_with(file):
    with pytest.raises(UnusableImage) as raised:
        open_image(file)
    return raised.value.counted_as


SEEN_AS = {
    "grey": (file_of(Image.new("L", (8, 8), 90)), (90, 90, 90)),
    "one bit": (file_of(Image.new("1", (8, 8), 1)), (255, 255, 255)),
    "16-bit grey": (file_of(Image.new("I;16", (8, 8), 90 * 257)), (90, 90, 90)),
    "float grey": (file_of(Image.new("F", (8, 8), 0.2), "TIFF"), (51, 51, 51)),
    "palette": (file_of(palette_image(), "GIF"), (200, 30, 60)),
    "transparent palette": (file_of(palette_image(), transparency=1), (255, 255, 255)),
    "transparent black": (file_of(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
    "half transparent": (file_of(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
    "grey with alpha": (file_of(Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
    "cmyk": (file_of(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    "cmyk with a damaged profile": (
        file_of(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=b"nonsense"),
        (255, 0, 0),
    ),
    "webp": (file_of(Image.new("RGB", (8, 8), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
}


@pytest.mark.parametrize("kind", SEEN_AS)
@pytest.mark.parametrize("through_pil", [False, True])
def test_every_mode_reads_as_a_person_sees_it(kind, through_pil):
    file, color = SEEN_AS[kind]
    image = open_image(image_bytes(opened(file)) if through_pil else file)
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(color, abs=1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_exif_rotation_is_applied_once(orientation, kind):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    file = file_of(noise(12, 20), kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(opened(file)))
    assert upright.shape[:2] == ((20, 12) if orientation < 5 else (12, 20))
    assert np.array_equal(open_image(file), upright)
    assert np.array_equal(open_image(image_bytes(opened(file))), upright)


@pytest.mark.parametrize(
    "file",
    [None, b"", b"<html>404</html>", file_of(noise(64, 64), "JPEG")[:900], file_of(noise(8, 8), "EPS")],
    ids=["null", "empty", "text", "cut short", "postscript"],
)
def test_what_is_not_a_whole_image_is_corrupt(file):
    assert problem_with(file) == CORRUPT


@pytest.mark.parametrize("size", [(8001, 8000), (100_000, 100_000), (1, 81)])
def test_an_oversized_image_is_known_from_its_header(size):
    assert problem_with(png_that_claims(*size)) == OVERSIZED


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "BMP", "WEBP"])
def test_damage_anywhere_gives_an_image_or_is_counted(kind):
    random, whole, outcomes = np.random.default_rng(0), file_of(noise(16, 16), kind), set()
    for _ in range(100):
        file = np.frombuffer(whole, np.uint8).copy()
        file[random.integers(0, min(len(file), 200), 2)] = random.integers(0, 256, 2)
        try:
            outcomes.add(open_image(file.tobytes()).mode)
        except UnusableImage as problem:
            outcomes.add(problem.counted_as)
    assert CORRUPT in outcomes
    assert outcomes <= {"RGB", CORRUPT, OVERSIZED}
