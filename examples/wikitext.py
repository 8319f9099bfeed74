"""WikiText-2's paragraphs (Merity et al. 2016)."""

from pathlib import Path

FILES = "WikiText-2's valid.txt and test.txt"


def read_paragraphs(file: Path) -> list[dict]:
    lines = (line.strip() for line in file.read_text(encoding="utf-8").splitlines())
    return [{"text": line} for line in lines if line and not line.startswith("=")]
