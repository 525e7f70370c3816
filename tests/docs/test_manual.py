"""The manual's links lead somewhere, the paths that it names exist, and the README lists it all."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "tests/acceptance/README.md", *DOCS]

# A word in backticks is a source path if it starts with one of our folders, or names a source file.
SOURCE_PATH = re.compile(
    r"(\.ci|bench|cli|cmake|deploy|docs|kernels|kvcache|models|runtime|scheduler|scripts|server"
    r"|tests|text|weights)/\S*|\S+\.(cpp|h|cu|cuh|py|sh)"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    """The page without its fenced code."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    """The file and the anchor, which may be empty, of each link and image."""
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


@each_page
def test_source_paths_exist(page):
    words = " ".join(re.findall(r"`([^`]+)`", prose(page))).split()
    missing = [
        path
        for path in filter(SOURCE_PATH.fullmatch, words)
        if not any(ROOT.glob(path)) and not (page.parent / path).exists()
    ]
    assert not missing


def test_the_readme_links_to_every_page():
    assert DOCS and not set(DOCS) - {file for file, _ in relative_links(README)}
