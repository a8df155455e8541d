import re
from pathlib import Path

import pytest

from docs.generate import PAGES
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.trainer.gating import Reason

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", PAGES)
def test_the_generated_pages_are_current(name):
    assert (ROOT / "docs" / name).read_text() == PAGES[name](), "run `make docs`"


def test_every_reason_is_documented():
    for page, reasons in (("events.md", list(ParseError)[1:]), ("serving.md", Reason)):
        text = (ROOT / "docs" / page).read_text()
        assert [reason for reason in reasons if f"`{reason.name.lower()}`" not in text] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
