"""From a file's bytes to the picture that a person sees."""

from __future__ import annotations

import contextlib
import io
import struct
import warnings
from functools import partial

from PIL import Image, ImageOps
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH

from sparkloom_server.tasks.vision import deep_images

MAX_PIXELS = 64_000_000
# Image processors scale the shorter side up, which would make a thin strip enormous.
MAX_ASPECT_RATIO = 80
# OpenJPEG sets memory aside for each tile that a header names.
_MOST_JPEG2000_TILES = 4096

CORRUPT = "corrupt_images"
OVERSIZED = "oversized_images"

# Not all that Pillow opens: for EPS, say, it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")


class UnusableImage(Exception):
    def __init__(self, counted_as: str, problem: str) -> None:
        super().__init__(f"The image {problem}.")
        self.counted_as = counted_as


def open_image(file: bytes | None) -> Image.Image:
    """Upright and in RGB, with anything transparent on white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = _opened(file := file or b"")
            has_deep_colours = deep_images.has_deep_colours(image)
            image.load()
            if deep_images.is_deep_grey(image):
                image = _in_place_of(image, deep_images.grey_as_eight_bits(image))
            elif has_deep_colours:
                image = _in_place_of(image, deep_images.colours_as_eight_bits(image, partial(_opened, file)))
            # Damaged metadata does not spoil the pixels.
            with contextlib.suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except Image.DecompressionBombError:
        raise UnusableImage(OVERSIZED, "has too many pixels") from None
    except deep_images.NoPicture:
        raise UnusableImage(CORRUPT, "has no pixel that is a number") from None
    except MemoryError:
        raise
    # Pillow's decoders raise many kinds on damaged files.
    except Exception:
        raise UnusableImage(CORRUPT, "is damaged, or in no known format") from None


def _opened(file: bytes) -> Image.Image:
    """Reads only the header, and refuses what would take too much memory to decode."""
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    (shorter, longer), tags = sorted(image.size), getattr(image, "tag_v2", {})
    # A TIFF is decoded a tile at a time, however small the image.
    pixels = max(shorter * longer, tags.get(TILEWIDTH, 0) * tags.get(TILELENGTH, 0))
    if pixels > MAX_PIXELS or longer > shorter * MAX_ASPECT_RATIO:
        raise Image.DecompressionBombError
    if image.format == "JPEG2000":
        sizes = struct.unpack_from(">6I", file, file.index(b"\xff\x4f\xff\x51") + 8)
        (width, height, left, top, tile_width, tile_height) = sizes
        pixels, tiles = (width - left) * (height - top), -(-width // tile_width) * -(-height // tile_height)
        if pixels > MAX_PIXELS or tiles > _MOST_JPEG2000_TILES:
            raise Image.DecompressionBombError
    return image


def _in_place_of(image: Image.Image, converted: Image.Image) -> Image.Image:
    if converted is not image and "exif" in image.info:
        converted.info["exif"] = image.info["exif"]
    return converted


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            inks, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image.convert("RGB")
