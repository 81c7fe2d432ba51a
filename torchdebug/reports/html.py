"""Parts as HTML. The templates escape all text, and take their colours from the page's theme."""

import base64
import re
from collections.abc import Iterable

import jinja2
from markupsafe import Markup, escape

from torchdebug._util.text import printable
from torchdebug.reports.parts import Part

_CODE = re.compile(r"`([^`\n]+)`")

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("torchdebug.reports"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_templates.filters["kind"] = lambda part: type(part).__name__
_templates.filters["code"] = lambda text: Markup(_CODE.sub(r"<code>\1</code>", str(escape(printable(text)))))
_templates.filters["base64"] = lambda data: base64.b64encode(data).decode()


def to_html(parts: Iterable[Part]) -> str:
    """A fragment for a notebook's output area."""
    return _templates.get_template("parts.html").render(parts=parts)


def to_page(title: str, parts: Iterable[Part]) -> str:
    """A whole page that needs no other file."""
    return _templates.get_template("page.html").render(title=title, parts=parts)
