"""Log messages and progress bars. They go to stderr, because stdout is reserved for results."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

ItemT = TypeVar("ItemT")

logger = logging.getLogger("egoground")


def format_count(count: int, noun: str) -> str:
    """Return `count` and the regular `noun`, such as "1 frame" or "2,000 frames"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def track_progress(
    items: Iterable[ItemT], description: str, total: int | None = None
) -> Iterator[ItemT]:
    """Yield `items` with a progress bar. Without a terminal, log `description` once instead."""
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        yield from track(items, description, total=total, console=console, transient=True)
    else:
        logger.info(description)
        yield from items
