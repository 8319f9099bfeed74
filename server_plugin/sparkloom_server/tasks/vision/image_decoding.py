"""From a file's bytes to the picture that a person sees."""

from __future__ import annotations

import contextlib
import io
import warnings

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from sparkloom_server.tasks.columns import files_of, require_files

MAX_PIXELS = 64_000_000
# Image processors scale the shorter side up, which would make a thin strip enormous.
MAX_ASPECT_RATIO = 80

CORRUPT = "corrupt_images"
OVERSIZED = "oversized_images"

# Not all that Pillow opens: for EPS, say, it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")


class UnusableImage(Exception):
    def __init__(self, counted_as: str) -> None:
        problem = "has too many pixels" if counted_as == OVERSIZED else "is damaged, or in no known format"
        super().__init__(f"The image {problem}.")
        self.counted_as = counted_as


def require_images(schema: pa.Schema) -> None:
    require_files(schema, "image")


def image_files(rows: pa.Table) -> pa.ChunkedArray:
    return files_of(rows, "image")


def open_image(file: bytes | None) -> Image.Image:
    """Upright and in RGB, with anything transparent on white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(file or b""), formats=_FORMATS)
            # Only the header has been read so far.
            shorter, longer = sorted(image.size)
            if shorter * longer > MAX_PIXELS or longer > shorter * MAX_ASPECT_RATIO:
                raise Image.DecompressionBombError
            image.load()
            # Damaged metadata does not spoil the pixels.
            with contextlib.suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except Image.DecompressionBombError:
        raise UnusableImage(OVERSIZED) from None
    except MemoryError:
        raise
    # Pillow's decoders raise many kinds on damaged files.
    except Exception:
        raise UnusableImage(CORRUPT) from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_eight_bits(image)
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


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which leaves nearly all of it white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode == "F":
        white = next((level for level in (1, 255) if values.max() <= level), 65535)
    else:
        white = 65535
    return Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
