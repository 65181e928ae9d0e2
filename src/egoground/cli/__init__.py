"""The `egoground` command. Subcommands defer their slow imports until they run."""

import errno
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tyro

from egoground.cli.augment import Augment
from egoground.cli.cache import CacheCommand
from egoground.cli.check import Check
from egoground.cli.demo import DemoCommand
from egoground.cli.ensemble import EnsembleCommand
from egoground.cli.evaluate import EvaluateCommand
from egoground.cli.label import Label
from egoground.cli.locate import LocateCommand
from egoground.cli.synth import Synth
from egoground.cli.train import Train
from egoground.cli.view import ViewCommand
from egoground.errors import InputError

COMMANDS: dict[str, Any] = {
    "demo": DemoCommand,
    "locate": LocateCommand,
    "check": Check,
    "view": ViewCommand,
    "eval": EvaluateCommand,
    "ensemble": EnsembleCommand,
    "synth": Synth,
    "label": Label,
    "train": Train,
    "augment": Augment,
    "cache": CacheCommand,
}
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(arguments: Sequence[str] | None = None) -> int:
    handler = logging.StreamHandler()
    logger = logging.getLogger("egoground")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        _run_command(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        return 141
    except (InputError, OSError) as error:
        with suppress(OSError):  # standard error may be on the same full disk
            print(f"egoground: {_format_error(error)}", file=sys.stderr)
        return 2
    finally:
        logger.removeHandler(handler)
    return 0


def _run_command(arguments: Sequence[str] | None) -> None:
    try:
        if list(sys.argv[1:] if arguments is None else arguments) == ["--version"]:
            from importlib.metadata import version

            print(f"egoground {version('egoground')}")
        else:
            _parse_arguments(arguments).run()
    finally:
        _flush_standard_output()


def _flush_standard_output() -> None:
    """Raise a write error now. At exit, the interpreter would print it as an ignored exception."""
    try:
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "standard output"
        raise


def _format_error(error: InputError | OSError) -> str:
    if isinstance(error, InputError):
        return str(error)
    cause = error.strerror or str(error)
    if error.errno in _NO_SPACE_ERRNOS:
        return (
            f"Cannot write {error.filename or 'an output or temporary file'}: {cause}. Free disk "
            "space, and run the command again; the files already written are kept."
        )
    location = f"{error.filename}: " if error.filename else ""
    return f"{location}{cause}. Fix the cause, and run the command again."


def _parse_arguments(arguments: Sequence[str] | None) -> Any:
    return tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="egoground",
        description="Find the object that a sentence describes in posed RGB-D frames. "
        "--version prints the version.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
