"""The manual's Python samples run, and the links lead somewhere."""

import re
from pathlib import Path

import pytest

import sparkloom as sl
from tests.topics import topic_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tests of confinement run these two.
FIRST_HOUR, PRODUCTION = ROOT / "docs" / "first-hour.md", ROOT / "docs" / "production.md"


def samples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def steps_of(page):
    """Each Python sample, with the output that is shown right after it, or "" if none is."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if samples_of(page) and page not in (FIRST_HOUR, PRODUCTION)],
    ids=lambda page: page.name,
)
def test_samples_run(page, loom, topics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    news = loom.spark.createDataFrame(
        [(row["text"], row["label"]) for row in topic_rows(30)], ["body", "topic"]
    )
    news.createOrReplaceTempView("news")
    names = {"sl": sl, "loom": loom, "news": news, "__name__": "__main__"}
    before = {job.id for job in loom.jobs()}
    for sample in samples_of(page):
        exec(compile(sample, page.name, "exec"), names)
    assert {job.status for job in loom.jobs() if job.id not in before} <= {"succeeded"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        if target.startswith("reference/") and page.name in ("index.md", "SUMMARY.md"):
            continue  # `make docs` generates these pages, and checks the links to them.
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_architecture_page_lists_every_folder_of_the_source():
    listing = re.search(r"(?s)## The folders\n\n```\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    listed, parents = set(), [ROOT]
    for indent, name in re.findall(r"(?m)^( *)(\S+)", listing[1]):
        depth = len(indent) // 2
        parents[depth + 1 :] = [parents[depth] / name]
        listed.add(parents[-1])
    packages = {
        file.parent
        for top in ("client", "protos", "server_plugin")
        for file in (ROOT / top).rglob("__init__.py")
    }
    assert listed == packages | {ROOT / "server_plugin/jvm"}
