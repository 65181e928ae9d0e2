"""A viser server that accepts connections only from pages served on loopback."""

import io
import re
from contextlib import redirect_stdout
from functools import partial
from typing import Self
from unittest.mock import patch

import viser
import websockets.asyncio.server

HOST = "127.0.0.1"
# Browsers let any site open a WebSocket to loopback, so the Origin header is checked. Any port is
# allowed, because an SSH tunnel may change it.
_LOCAL_ORIGINS = [re.compile(r"http://(127\.0\.0\.1|localhost|\[::1\])(:\d+)?"), None]


class LocalServer(viser.ViserServer):
    def __init__(self, port: int) -> None:
        """Listen on `port`, on the next free port if it is in use, or on any if `port` is 0."""
        # viser has no option to restrict origins or to suppress its banner.
        serve = partial(websockets.asyncio.server.serve, origins=_LOCAL_ORIGINS)
        with (
            patch.object(websockets.asyncio.server, "serve", serve),
            redirect_stdout(io.StringIO()),
        ):
            super().__init__(HOST, port, label="egoground", verbose=False)
        self.gui.configure_theme(show_logo=False, show_share_button=False)
        self.gui.main_panel.dock_right()
        self.gui.main_panel.set_width(380)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exc_info: object) -> None:
        with redirect_stdout(io.StringIO()):
            self.stop()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.get_port()}"

    def request_share_url(self, verbose: bool = True) -> None:
        """Do nothing, so that no client can open viser's public tunnel."""
