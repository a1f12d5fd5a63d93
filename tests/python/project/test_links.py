"""Every relative link in the manual leads to a file, and to a heading that the file has."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "tests/fixtures/README.md", *DOCS]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {*counts, *(f"{name}-{n}" for name, count in counts.items() for n in range(1, count))}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_a_link_to_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`.c\n[1](#a-bc) [2](#d) [3](gone.md)\n```\n# d\n```\n")
    assert [link for link in relative_links(page) if not resolves(page, link)] == ["#d", "gone.md"]


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in relative_links(ROOT / "README.md")}
    assert [page.name for page in DOCS if page not in linked] == []
