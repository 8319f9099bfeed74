import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from sparkloom.data.media import image_bytes
from sparkloom_server.tasks.vision.image_decoding import OVERSIZED, UnusableImage, open_image
from tests.server.tasks.vision.pictures import file_of, opened

PICTURE = np.arange(256.0).reshape(16, 16)
COLOURS = np.dstack([PICTURE, PICTURE.T, 255 - PICTURE])


def tiff(values, kind, deflate=False, more=None):
    """Pillow writes few of these types."""
    values = values.astype(kind)
    order, colours = ">" if kind[0] == ">" else "<", values.ndim == 3
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: values.shape[1], 257: len(values), 258: values.itemsize * 8, 259: 8 if deflate else 1}
    tags |= {262: 2 if colours else 1, 273: 8, 277: 3 if colours else 1, 278: len(values), 279: len(data)}
    tags |= {339: " uif".index(values.dtype.kind), **(more or {})}
    entries = [
        struct.pack(f"{order}HHI4s", tag, 2, 4, value)
        if isinstance(value, bytes)
        else struct.pack(f"{order}HHII", tag, 4, 1, value)
        for tag, value in sorted(tags.items())
    ]
    start = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def png_of_16_bits(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", 16, 16, 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


def assert_shows(file, picture, tolerance=1):
    expected = picture if picture.ndim == 3 else np.dstack([picture] * 3)
    np.testing.assert_allclose(np.asarray(open_image(file), float), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        *((kind, 0, 255) for kind in ("i4", ">i4", "u4", "i2", ">i2", "u2", ">u2", "f4", ">f4")),
        *((kind, 0, white) for kind in ("u2", "i4", "f4") for white in (1023, 4095, 65535)),
        ("i4", 0, 100_000),
        ("i4", 0, 2**31 - 1),
        ("u4", 0, 2**32 - 1),
        ("i1", -128, 127),
        ("i2", -1024, 3071),
        ("i4", -(2**31), 2**31 - 1),
        *(("f4", 0, white) for white in (1e-6, 1, 1.02, 10, 1e9)),
        ("f4", -1, 1),
        ("f4", -80, -3),
    ],
)
def test_grey_of_any_type_and_range_gives_the_picture(kind, black, white):
    values = black + PICTURE / 255 * (white - black)
    assert_shows(tiff(values if "f" in kind else values.round(), kind), PICTURE)


@pytest.mark.parametrize("kind", ["i4", "u2", "f4"])
def test_a_dark_picture_stays_as_dark_as_in_8_bits_also_from_pil(kind):
    file = tiff(PICTURE // 20, kind, deflate=True)
    assert_shows(file, PICTURE // 20, 0)
    assert_shows(image_bytes(opened(file)), PICTURE // 20, 0)


def test_a_mask_of_zeros_and_ones_is_black_and_white():
    assert_shows(tiff(PICTURE % 2, "i4"), PICTURE % 2 * 255)


@pytest.mark.parametrize(
    ("value", "shown"), [(np.nan, 0), (np.inf, 255), (-np.inf, 0), (-3.4e38, 0), (-99, 0)]
)
def test_missing_values_leave_the_others_as_they_are(value, shown):
    values, picture = PICTURE / 255, PICTURE.copy()
    values[4:8], picture[4:8] = value, shown
    assert_shows(tiff(values, "f4", more={42113: b"-99"}), picture)


def test_one_extreme_value_or_a_narrow_band_does_not_flatten_the_picture():
    values = PICTURE.copy()
    values[-1, -1] = 1e9
    assert_shows(tiff(values, "i4"), PICTURE, 4)
    assert_shows(tiff(30_000 + PICTURE // 2, "u2"), PICTURE, 5)


def test_an_image_without_a_number_is_the_rows_error():
    with pytest.raises(UnusableImage, match="no pixel that is a number"):
        open_image(tiff(PICTURE * np.nan, "f4"))


def test_what_a_deep_file_says_of_white_transparency_and_rotation_holds():
    assert_shows(tiff(65535 - PICTURE * 257, "u2", more={262: 0}), PICTURE)
    assert_shows(tiff(PICTURE, "i4", more={274: 3}), PICTURE[::-1, ::-1])
    image, exif = Image.fromarray((PICTURE * 257).astype(np.uint16)), Image.Exif()
    exif[274] = 3
    assert_shows(file_of(image, exif=exif), PICTURE[::-1, ::-1])
    assert_shows(file_of(image, transparency=0), np.where(PICTURE == 0, 255, PICTURE))


@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_colours_in_16_bits_give_the_picture(white):
    values = (COLOURS / 255 * white).round()
    files = [
        tiff(values, "u2"),
        tiff(values, ">u2"),
        tiff(values, "u2", deflate=True),
        png_of_16_bits(values),
    ]
    files += [png_of_16_bits(np.dstack([values, np.full((16, 16), alpha)])) for alpha in (white, 65535)]
    for file in files:
        assert_shows(file, COLOURS)


@pytest.mark.parametrize("mode", ["LAB", "YCbCr", "RGBX", "PA"])
def test_other_modes_give_the_picture(mode):
    image = Image.new("RGB", (16, 16), (204, 51, 102))
    converted = image.convert("P").convert(mode) if mode == "PA" else image.convert(mode)
    assert_shows(file_of(converted, "TIFF"), np.asarray(image), 3)


def test_a_small_file_with_huge_or_countless_tiles_is_refused_by_its_header():
    jpeg2000 = bytearray(file_of(Image.new("L", (8, 8)), "JPEG2000", no_jp2=True))
    struct.pack_into(">6I", jpeg2000, 8, 4000, 4000, 0, 0, 16, 16)
    for file in (tiff(PICTURE, "u1", True, {322: 40_000, 323: 40_000}), bytes(jpeg2000)):
        with pytest.raises(UnusableImage) as raised:
            open_image(file)
        assert raised.value.counted_as == OVERSIZED
