"""`egoground cache`."""

from dataclasses import dataclass
from typing import Literal

import tyro


@dataclass(frozen=True)
class CacheCommand:
    """Show or clear the cache of encoded scenes, which contains images of your rooms."""

    action: tyro.conf.Positional[Literal["info", "clear"]] = "info"
    """clear deletes egoground's entries. Other files and downloaded models are kept."""

    def run(self) -> None:
        from egoground.utils.cache.store import get_user_cache_directory, list_cache_files
        from egoground.utils.logging import format_count

        directory = get_user_cache_directory()
        sizes_bytes = {path: stat.st_size for path, stat in list_cache_files(directory)}
        summary = (
            f"{format_count(len(sizes_bytes), 'file')}, {sum(sizes_bytes.values()) / 1e6:,.1f} MB"
        )
        if self.action == "clear":
            for path in sizes_bytes:
                path.unlink(missing_ok=True)
            summary = f"deleted {summary}"
        print(f"{directory}: {summary}")
