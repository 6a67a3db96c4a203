"""Listings as one self-contained HTML page: the user's source, and a column for each ISA level."""

import linecache
from collections.abc import Iterator, Sequence
from html import escape

from jitgen.asm.listing import intel_lines
from jitgen.asm.program import Program
from jitgen.origins import Origin

_CONTEXT_LINES = 2
_STYLE = """
:root { color-scheme: light dark; font: 13px/1.45 ui-monospace, Menlo, Consolas, monospace }
body { margin: 0; height: 100vh; display: flex; overflow-x: auto }
section { flex: 1 0 34em; overflow: auto; border-right: 1px solid #8884 }
h2 { position: sticky; top: 0; left: 0; margin: 0; padding: .5em 1em; font-size: 1em;
     background: Canvas; border-bottom: 1px solid #8884 }
div { white-space: pre; padding: 0 1em; min-width: max-content }
.label { font-weight: bold }
.loop { color: light-dark(#0b5cad, #7cb7ff); margin-top: .6em }
.loop, .source { white-space: normal; min-width: 0; padding-left: 6em }
.comment, span { color: GrayText }
.source { color: light-dark(#1a7f37, #6fdd8b) }
[data-origin] { cursor: pointer }
.lit { background: #f5c51855 }
"""
# Pointing at a line lights up all that share its origin, and a click scrolls each column to them.
_SCRIPT = """
const sharing = (row, within) => within.querySelectorAll(`[data-origin="${row.dataset.origin}"]`);
document.addEventListener("mouseover", event => {
  document.querySelectorAll(".lit").forEach(row => row.classList.remove("lit"));
  const row = event.target.closest("[data-origin]");
  if (row) sharing(row, document).forEach(other => other.classList.add("lit"));
});
document.addEventListener("click", event => {
  const row = event.target.closest("[data-origin]");
  if (row) for (const column of document.querySelectorAll("section")) {
    const first = sharing(row, column)[0];
    if (first && !column.contains(row)) column.scrollTop = first.offsetTop - innerHeight / 4;
  }
});
"""


def html_page(programs: Sequence[Program]) -> str:
    origins: dict[Origin, int] = {}
    columns: dict[str, list[str]] = {}
    for program in programs:
        rows = columns.setdefault(program.isa, [])
        for line in intel_lines(program):
            number = line.origin and origins.setdefault(line.origin, len(origins))
            remark = f"  <span>; {escape(line.remark)}</span>" if line.remark else ""
            rows.append(_row(line.kind, escape(line.text) + remark, number))
    sections = [*_sources(origins), *columns.items()]
    title = escape(", ".join(dict.fromkeys(program.name for program in programs)))
    body = "".join(
        f"<section><h2>{escape(name)}</h2>\n{''.join(rows)}</section>\n" for name, rows in sections
    )
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
        f"<style>{_STYLE}</style></head>\n<body>{body}<script>{_SCRIPT}</script></body></html>\n"
    )


def _sources(origins: dict[Origin, int]) -> Iterator[tuple[str, list[str]]]:
    """Of each file, the lines that made code and those around them."""
    for path in dict.fromkeys(origin.path for origin in origins):
        around = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
        shown = {origin.line + n for origin in origins if origin.path == path for n in around}
        rows = [
            _row("", f"<span>{line:>4}</span>  {escape(text.rstrip())}", origins.get(at))
            for line in sorted(shown)
            if (text := linecache.getline(*(at := Origin(path, line))))
        ]
        if rows:
            yield path, rows


def _row(kind: str, content: str, origin: int | None) -> str:
    attributes = f' class="{kind}"' * bool(kind) + f' data-origin="{origin}"' * (origin is not None)
    return f"<div{attributes}>{content}</div>\n"
