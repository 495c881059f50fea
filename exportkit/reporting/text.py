"""Lines of a printed report, folded to the terminal's width."""

from __future__ import annotations

import re
import shutil
import textwrap

_WIDEST = 120
_TENSOR = re.compile(r"(\b\w{1,16}: )?\w+\[[^][]{0,40}\]")
_GLUE = "\0"  # stands for a space at which a line must not break


def line_width() -> int:
    """The terminal's, or 80 without one."""
    return min(max(shutil.get_terminal_size().columns, 40), _WIDEST)


def folded(text: str, lead: str = "", indent: int | None = None) -> str:
    """`text` after `lead`. Its further lines start below it, or at `indent`."""
    later = " " * (len(lead) if indent is None else indent)
    parts = _TENSOR.sub(lambda found: found[0].replace(" ", _GLUE), text).splitlines() or [""]
    lines = [
        line
        for number, part in enumerate(parts)
        for line in textwrap.wrap(
            part,
            line_width(),
            initial_indent=later if number else lead,
            subsequent_indent=later,
            break_on_hyphens=False,
        )
    ]
    return "\n".join(lines).replace(_GLUE, " ") or lead.rstrip()


def row(title: str, text: str, title_width: int = 8) -> str:
    return folded(text, f"  {title:{title_width}} ")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
