from torchdebug.reports.html import to_html
from torchdebug.reports.parts import Heading, Picture, Preformatted, Table, Text
from torchdebug.reports.text import to_text

HOSTILE = "<script>[red]\x1b[2J"
PARTS = [
    Heading(HOSTILE),
    Text(HOSTILE),
    Preformatted(HOSTILE),
    Table([HOSTILE], [[HOSTILE], [Text(HOSTILE)]]),
]


def test_users_text_stays_text_in_a_terminal():
    text = to_text(PARTS)
    assert text.count("<script>[red]\\x1b[2J") == 6 and "\x1b" not in text


def test_users_text_stays_text_in_html():
    page = to_html([*PARTS, Picture(b"", '"><script>')])
    assert page.count("&lt;script&gt;") == 7 and "<script" not in page
