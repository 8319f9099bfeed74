"""From an audio file's bytes to one channel at a model's sample rate, by FFmpeg."""

from __future__ import annotations

import io
import itertools

import numpy as np

from sparkloom_server.executor.failures import RowError

MOST_BYTES, MOST_SECONDS = 500 * 10**6, 2 * 3600
# Not FFmpeg's playlists, which name other files and URLs for it to open.
_FORMATS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,au,caf,amr,asf,nistsphere"


class TooLong(RowError):
    pass


def decode_audio(file: bytes | None, rate: int, most_seconds: float = MOST_SECONDS) -> np.ndarray:
    import av

    if len(file or b"") > MOST_BYTES:
        raise TooLong(f"The audio file is over the limit of {MOST_BYTES // 10**6} MB.")
    pieces, samples = [], 0
    try:
        options = {"format_whitelist": _FORMATS}
        with av.open(io.BytesIO(file or b""), "r", options=options, metadata_errors="ignore") as container:
            resampler = av.AudioResampler("flt", rate=rate)
            for frame in itertools.chain(container.decode(audio=0), [None]):
                for part in resampler.resample(frame):
                    pieces.append(part.to_ndarray().reshape(part.samples, -1).mean(1))
                    samples += part.samples
                if samples > most_seconds * rate:
                    raise TooLong(f"The recording is over the limit of {most_seconds / 60:g} minutes.")
    except TooLong:
        raise
    except (av.FFmpegError, IndexError, ValueError):
        raise RowError("The audio file is damaged, or in no known format.") from None
    if not samples or not np.isfinite(sound := np.concatenate(pieces)).all():
        raise RowError("The audio file holds no sound that can be read.")
    return sound
