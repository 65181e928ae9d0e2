"""The `egoground locate` command."""

import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import egoground
from egoground.cli.capture import CaptureFlags, CaptureFlagsField, make_float_tuple_spec
from egoground.cli.queries import STANDARD_INPUT, LocateRequest, read_requests
from egoground.errors import InputError
from egoground.grounders.query_validation import validate_query

if TYPE_CHECKING:
    from egoground.grounders.answer import Answer
    from egoground.grounders.base import Grounder, Scene

NO_SENTENCE_MESSAGE = (
    'No sentence was given. Add one in quotes ("the chair by the door"), a --file of them, '
    "or - for standard input."
)
_FUNCTION_WORDS = frozenset("the a an my on in by near next of to under above".split())

logger = logging.getLogger("egoground")


@dataclass(frozen=True)
class LocateCommand:
    """Print ranked 9-DoF boxes for each sentence, in the capture's world frame."""

    capture: tyro.conf.Positional[Path]
    """A directory or archive of posed RGB-D frames, or a JSON list of objects."""
    sentences: Annotated[
        tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="SENTENCE...")
    ] = ()
    """Quoted sentences, such as "the chair next to the window"; or - for standard input."""
    file: Path | None = None
    """A file of sentences: one per line, as text or JSON, or a .json list. Lines are streamed."""
    model: str | None = None
    """small, a checkpoint, a published network, an ensemble's .json, or an OWL-ViT detector."""
    top: int = 10
    """Number of boxes per sentence."""
    json: bool = False
    """Print each answer as one line of JSON."""
    out: Path | None = None
    """Output directory for answers.json, one image per sentence, scene.html and scene.glb. Earlier
    results in it are kept."""
    ply: bool = False
    """Also write each target's point cloud to --out."""
    viewpoint: Annotated[tuple[float, float, float] | None, make_float_tuple_spec("X Y Z")] = None
    """The speaker's position in the world frame, which determines left and right."""
    exclude: Annotated[
        tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="ID...")
    ] = ()
    """Ids of objects that are not the target. They can still be anchors."""
    device: str | None = None
    """PyTorch device, such as cpu, cuda or mps. Defaults to the best available."""
    reading: CaptureFlagsField = field(default_factory=CaptureFlags)

    def run(self) -> None:
        requests = self._collect_requests()
        scan: Any = self.reading.open_capture(self.capture)
        if self.ply and not hasattr(scan, "frames"):
            raise InputError(f"{self.capture} is a list of objects, with no points. Omit --ply.")
        if self.out is None:
            grounder = egoground.load(self.model, self.device)
            self._answer_requests(grounder, grounder.encode(scan), requests, lambda _: None)
            return
        from egoground.visualization.output_files import AnswerWriter, acquire_answers_directory

        with acquire_answers_directory(self.out.expanduser()) as directory:
            grounder = egoground.load(self.model, self.device)
            scene = grounder.encode(scan)
            writer = AnswerWriter(directory, str(self.capture), scene, self.ply, grounder.cache)
            try:
                with _handle_termination(lambda signal_number, _: sys.exit(128 + signal_number)):
                    self._answer_requests(grounder, scene, requests, writer.write_answer)
            finally:  # a stream may end with a signal or a closed pipe
                if writer.answers:
                    with _handle_termination(signal.SIG_IGN):
                        page_name = writer.write_scene_files().name
                    location = directory.path.resolve()
                    logger.info(f"The images, {page_name} and answers.json are in {location}")

    def _collect_requests(self) -> Iterable[LocateRequest]:
        """Validate the arguments and open the sources of requests, before a model is loaded."""
        defaults = LocateRequest("", self.top, self.viewpoint, tuple(chain(*self.exclude)))
        validate_query("any", self.top, self.viewpoint)
        if self.ply and self.out is None:
            raise InputError("--ply requires an output directory. Add --out DIRECTORY.")
        if len(self.sentences) > 1 and any(
            text.lower() in _FUNCTION_WORDS for text in self.sentences
        ):
            joined_text = " ".join(self.sentences)
            raise InputError(f"Each argument is one sentence. Put it in quotes: {joined_text!r}.")
        argument_requests = [
            replace(defaults, text=text) for text in self.sentences if text != STANDARD_INPUT
        ]
        for request in argument_requests:
            request.validate_fields()
        sources = [self.file] if self.file else []
        if STANDARD_INPUT in self.sentences and Path(STANDARD_INPUT) not in sources:
            sources.append(Path(STANDARD_INPUT))
        if not argument_requests and not sources:
            raise InputError(NO_SENTENCE_MESSAGE)
        return chain(argument_requests, *(read_requests(source, defaults) for source in sources))

    def _answer_requests(
        self,
        grounder: "Grounder[Any]",
        scene: "Scene",
        requests: Iterable[LocateRequest],
        save_answer: Callable[["Answer"], None],
    ) -> None:
        """Print a reply per request, after calling `save_answer`.

        An invalid streamed request gets an error reply, and does not stop the others.
        """
        from egoground.visualization.text import format_answer

        if STANDARD_INPUT in (*self.sentences, str(self.file)):
            logger.info("Ready: one sentence per line, until the input ends.")
        request_count = error_count = 0
        for request in requests:
            request_count += 1
            id_field = {} if request.id is None else {"id": request.id}
            try:
                request.validate_fields()
                answer = grounder.locate(
                    scene, request.text, request.top, request.viewpoint, request.exclude
                )
            except InputError as error:
                if not request.source_location:
                    raise
                error_count += 1
                logger.warning(f"{request.source_location}: {error}")
                if self.json:
                    _print_line(
                        json.dumps(
                            id_field | {"text": request.text, "boxes": [], "error": str(error)}
                        )
                    )
                continue
            try:
                save_answer(answer)
            finally:  # the answer is printed even if the disk is full
                _print_line(
                    json.dumps(id_field | answer.to_dict())
                    if self.json
                    else format_answer(answer) + "\n"
                )
        if not request_count:
            raise InputError(NO_SENTENCE_MESSAGE)
        if error_count:
            raise InputError(
                f"{error_count} of {request_count} sentences could not be answered; see above."
            )


@contextmanager
def _handle_termination(handler: Any) -> Iterator[None]:
    """Install `handler` for SIGTERM and SIGHUP, unless they are ignored or already handled."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and is_main_thread
        and signal.getsignal(number) == signal.SIG_DFL
    ]
    try:
        for number in signal_numbers:
            signal.signal(number, handler)
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def _print_line(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows may not be UTF-8
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
