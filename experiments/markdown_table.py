"""Markdown tables for the experiments' reports."""

from rich import box
from rich.console import Console
from rich.table import Table


def format_markdown_table(header, rows):
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(width=1000, color_system=None, markup=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().strip() + "\n"
