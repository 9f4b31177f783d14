import re

import pytest

import recam
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)  # a shell comment is no heading
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_source_file_that_a_page_names_is_there(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            assert anchor in anchors(target), f"{name}#{anchor}"
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "recam" / path).exists(), path


def test_the_readme_links_to_every_page_of_the_manual():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_changelog_has_a_section_for_this_version():
    release = recam.__version__.partition(".dev")[0]
    assert f"\n## {release}\n" in (ROOT / "CHANGELOG.md").read_text()
