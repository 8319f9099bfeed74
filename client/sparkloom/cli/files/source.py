"""The bytes of a file or a pipe, unzipped and decoded."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, cast

from charset_normalizer import from_bytes
from tqdm import tqdm

from sparkloom.cli.files import limits
from sparkloom.cli.files.table import ReadOptions, warn
from sparkloom_protos.errors import DataError, PlanError

BLOCK_BYTES = 1 << 20
SEARCHED_BLOCKS, SAMPLED_BLOCKS = 256, 2
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# What Windows programs save. Other code pages cannot be told apart safely, so they need --encoding.
OTHER_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Stands for bytes that cannot be decoded. Unlike U+FFFD, no file can hold it.
UNDECODABLE = "\ud800"
codecs.register_error("sparkloom.mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


class Source:
    """A file that can be read from its start as often as a reader needs."""

    def __init__(self, path: Path, name: str, options: ReadOptions) -> None:
        self.path, self.name, self.options = path, name, options
        self._replaces, self._warned = True, False

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as raw:
            zipped = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            try:
                yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise DataError(f"{self.name} is a damaged gzip file ({error}). Copy it again.") from None

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For readers that jump about, since each jump back would unzip the file from its start."""
        with self.binary() as stream:
            if not isinstance(stream, gzip.GzipFile):
                yield stream
                return
            with tempfile.TemporaryFile(prefix="sparkloom-") as copy:
                for block in iter(partial(stream.read, BLOCK_BYTES), b""):
                    if copy.tell() + copy.write(block) > limits.UNZIPPED_BYTES:
                        limit = f"{limits.UNZIPPED_BYTES >> 20} MiB when unzipped"
                        raise limits.TooLarge(self.name, limit, "Unzip it first.")
                yield copy

    @cached_property
    def head(self) -> bytes:
        with self.binary() as stream:
            return stream.read(4096)

    def lines(self, *, progress: bool = False) -> Iterator[str]:
        """Each line with its own ending, be that LF, CRLF or CR."""
        lines = self.pieces(limits.ROW_CHARACTERS + 1)
        if progress and self.options.progress:
            lines = tqdm(lines, desc="Checking", unit=" lines", unit_scale=True, delay=1, leave=False)
        for number, line in enumerate(lines, 1):
            if len(line) > limits.ROW_CHARACTERS:
                limits.check_row(f"{self.name}, line {number}", len(line))
            yield line

    def first_lines(self, count: int) -> list[str]:
        """Those that are not blank, stripped. Of a long one, only the start."""
        pieces = itertools.islice(self.pieces(1 << 16), count + 1000)
        return list(itertools.islice(filter(None, map(str.strip, pieces)), count))

    def pieces(self, longest: int) -> Iterator[str]:
        """The lines, with a line over `longest` characters in several pieces."""
        number = 1
        with self.binary() as stream, io.TextIOWrapper(stream, self.encoding, "sparkloom.mark", "") as text:
            try:
                while piece := text.readline(longest):
                    yield self._replace_undecodable(piece, number) if UNDECODABLE in piece else piece
                    number += piece[-1] in "\r\n"
            except UnicodeError:  # UTF-16 or UTF-32 was named, but there is no mark to give the byte order.
                raise self._wrong_encoding(number) from None

    @cached_property
    def encoding(self) -> str:
        if (stated := self.options.encoding) and not self.head.startswith(BYTE_ORDER_MARKS):
            try:
                "".encode(stated)
            except LookupError:
                raise PlanError(f"Unknown --encoding {stated!r}. Try utf-8, cp1252 or shift_jis.") from None
            return stated
        sample = self._sample()
        valid = sample.decode(errors="ignore")
        stray, multibyte = len(sample) - len(valid.encode()), len(valid.encode()) - len(valid)
        # charset_normalizer would take UTF-8 for Windows-1252 if it has one stray byte, or many "£" and "€".
        is_utf8 = stray <= multibyte and sample.count(0) <= len(sample) / 4
        match = None if is_utf8 else from_bytes(sample, cp_isolation=OTHER_ENCODINGS).best()
        if match and match.encoding == "cp1252":
            warn(f"{self.name} is not UTF-8, so it was read as Windows-1252. If wrong, pass --encoding.")
        # So many are the letters of some code page, and replacing them would lose the text.
        self._replaces = stray <= max(multibyte, 3, len(sample) / 100)
        return match.encoding if match else "utf-8-sig" if self.head.startswith(codecs.BOM_UTF8) else "utf-8"

    def _sample(self) -> bytes:
        """From where the file stops being ASCII, which says nothing of its encoding."""
        with self.binary() as stream:
            blocks = (stream.read(BLOCK_BYTES) for _ in range(SEARCHED_BLOCKS))
            after_ascii: Iterator[bytes] = itertools.dropwhile(bytes.isascii, blocks)
            sample = b"".join(itertools.islice(after_ascii, SAMPLED_BLOCKS))
        while len(sample) > BLOCK_BYTES and re.search(rb"[\xd8-\xdb]", sample[-2:]):
            sample = sample[:-4]  # It might end in the middle of a UTF-16 surrogate pair.
        return sample or self.head

    def _replace_undecodable(self, text: str, line: int) -> str:
        if not self._replaces:
            raise self._wrong_encoding(line)
        if not self._warned:
            self._warned = True
            warn(
                f"{self.name}, line {line}: bytes that are not {self.encoding.removesuffix('-sig').upper()} "
                "are replaced with U+FFFD, here and below. If the file has another encoding, pass --encoding."
            )
        return text.replace(UNDECODABLE, "\ufffd")

    def _wrong_encoding(self, line: int) -> DataError:
        return DataError(
            f"{self.name}, line {line}: this is not {self.encoding.removesuffix('-sig').upper()} text. "
            "Save the file as UTF-8, or name its encoding, as in --encoding cp1251 or --encoding shift_jis."
        )


def require_file(location: str) -> None:
    if "://" in location:
        raise DataError(
            "A FILE is on this machine. For files that the cluster reads, name their format and their URI, "
            "as in --table 'parquet.`s3a://corp/tickets`'."
        )
    if location != "-" and not (location and Path(location).expanduser().exists()):
        raise DataError(f"There is no file {location!r} on this machine. Check the path.")


@contextmanager
def open_source(location: str, options: ReadOptions) -> Iterator[Source]:
    """Open a path, or standard input for "-". A pipe goes to a temporary file, as readers read twice."""
    path = Path(location).expanduser()
    if location != "-" and path.is_file():
        yield Source(path, location, options)
        return
    require_file(location)
    with tempfile.TemporaryDirectory(prefix="sparkloom-") as folder:
        copy = Path(folder, "input")
        with copy.open("wb") as target:
            if location == "-":
                shutil.copyfileobj(sys.stdin.buffer, target)
            else:
                with path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, target)
        yield Source(copy, "standard input" if location == "-" else location, options)
