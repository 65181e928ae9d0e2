"""The `egoground demo` command."""

from dataclasses import dataclass
from pathlib import Path

from egoground.cli.locate import LocateCommand

DEMO_ROOM_PATH = Path(__file__).parent.parent / "demo_room"
DEMO_SENTENCES = (
    "the picture above the sofa",
    "the chair nearest the door",
    "the teddy bear on the sofa",
    "the plant on the table",
)


@dataclass(frozen=True)
class DemoCommand:
    """Ground four sentences in the bundled demo room, and render the answers."""

    out: Path = Path("egoground-demo")
    """Output directory for the images."""
    device: str | None = None
    """PyTorch device, such as cpu, cuda or mps. Defaults to the best available."""

    def run(self) -> None:
        LocateCommand(DEMO_ROOM_PATH, DEMO_SENTENCES, top=3, out=self.out, device=self.device).run()
