"""Plain-text tables."""

import io
from collections.abc import Sequence

from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED_WIDTH = 2**30


def format_table(rows: Sequence[Sequence[str]], justifications: Sequence[JustifyMethod]) -> str:
    """Align `rows` in columns two spaces apart, with one entry of `justifications` per column.

    The result does not depend on the terminal: it has no styles, and is never wrapped or truncated.
    """
    table = Table.grid(*(Column(justify=justify) for justify in justifications), padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))  # `Text` disables rich's markup and emoji codes
    # With `height` unset, rich would replace `width` by 80 on a dumb terminal.
    console = Console(file=io.StringIO(), width=_UNLIMITED_WIDTH, height=len(rows))
    lines = console.render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
