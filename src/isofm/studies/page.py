"""A report of sections, tables and figures, written as one self-contained HTML file."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from isofm.data.outputs import write_output_bytes


@dataclass(frozen=True)
class Cell:
    text: str
    annotation: str = ""  # in small type, such as a standard deviation
    is_best: bool = False

    def __str__(self) -> str:
        return f"{self.text} {self.annotation}".strip()


@dataclass(frozen=True)
class Table:
    """The first `label_column_count` columns identify a row, and the others hold its numbers."""

    caption: str
    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    label_column_count: int = 1
    is_collapsed: bool = False

    def to_strings(self) -> list[list[str]]:
        """The header, then each row, as plain text."""
        return [[str(cell) for cell in row] for row in (self.header, *self.rows)]

    def to_markdown(self) -> str:
        header, *rows = self.to_strings()
        separator = ["---"] * self.label_column_count + ["--:"] * (len(header) - self.label_column_count)
        return "\n".join(
            [self.caption, "", *(f"| {' | '.join(row)} |" for row in (header, separator, *rows))]
        )


@dataclass(frozen=True)
class Figure:
    caption: str
    png: bytes
    is_wide: bool = False  # spans the full page width

    @property
    def data_uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass(frozen=True)
class Section:
    heading: str
    text: str = ""
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = ()


def write_page(
    path: Path, title: str, introduction: str, sections: Sequence[Section], overwrite: bool
) -> Path:
    """Render the page to the HTML file `path`, and return that path."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("isofm.studies", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = templates.get_template("page.html")
    page = template.render(title=title, introduction=introduction, sections=sections)
    write_output_bytes(path, page.encode(), overwrite)
    return path
