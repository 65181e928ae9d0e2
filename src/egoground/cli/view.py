"""The `egoground view` command."""

import time
import webbrowser
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

import egoground
from egoground.cli.capture import CaptureFlags, CaptureFlagsField
from egoground.errors import InputError
from egoground.grounders.query_validation import validate_query


@dataclass(frozen=True)
class ViewCommand:
    """Serve an interactive 3D viewer that grounds typed sentences, until Ctrl-C."""

    capture: tyro.conf.Positional[Path]
    """A directory of posed RGB-D frames, or a JSON list of objects."""
    model: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = ()
    """The initial model, as for locate. Repeat the flag to add models to the menu."""
    top: int = 5
    """Number of candidate boxes per sentence."""
    port: int = 8080
    """Port on 127.0.0.1. If it is in use, the next free port is used."""
    open: bool = False
    """Open the page in the default browser."""
    device: str | None = None
    """PyTorch device, such as cpu, cuda or mps. Defaults to the best available."""
    reading: CaptureFlagsField = field(default_factory=CaptureFlags)

    def run(self) -> None:
        validate_query("any", self.top)
        if not 0 <= self.port <= 65535:
            raise InputError(f"--port is {self.port}. Pass 1 to 65535, or 0 for any free port.")
        scan: Any = self.reading.open_capture(self.capture)

        from egoground.networks.pretrained import PRETRAINED_NAMES
        from egoground.rgbd.scan import Scan
        from egoground.utils.logging import logger
        from egoground.visualization.viewer.app import Viewer
        from egoground.visualization.viewer.server import LocalServer

        def load_and_encode(name: str) -> tuple[Any, Any]:
            grounder = egoground.load(name, self.device)
            return grounder, grounder.encode(scan)

        pretrained_names = PRETRAINED_NAMES if isinstance(scan, Scan) else ()
        model_names = list(dict.fromkeys([*self.model, "default", *pretrained_names]))
        with LocalServer(self.port) as server:
            Viewer(server, load_and_encode, model_names, self.top)
            print(server.url, flush=True)
            logger.info("Open this URL in a browser. Ctrl-C stops the viewer.")
            if self.open:
                webbrowser.open(server.url)
            with suppress(KeyboardInterrupt):
                while True:
                    time.sleep(3600)
