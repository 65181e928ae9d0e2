"""No command loses a result or exposes a room: write errors, output directories and the cache."""

import errno
import io
import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from egoground.cli import main
from egoground.errors import InputError
from egoground.utils.cache.keys import compute_digest
from egoground.utils.cache.store import DiskCache
from egoground.utils.file_io import write_file, write_image
from egoground.utils.output_directory import acquire_output_directory


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` fail in this process, as on a full disk."""
    limits, dont_write_bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = dont_write_bytecode


def get_mode(path):
    return path.stat().st_mode & 0o777


def test_short_jpeg_write_raises_and_keeps_previous_file(tmp_path):
    path, buffer = tmp_path / "a.jpg", io.BytesIO()
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1"))
    image.save(buffer, "JPEG")
    path.write_bytes(b"previous")
    with pytest.raises(OSError) as caught, limit_file_size(buffer.tell() - 10):
        write_image(path, image, "JPEG")
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"previous"


def test_failed_tensor_write_raises_os_error(tmp_path):
    import torch

    from egoground.utils.safetensors_io import save_tensors

    with pytest.raises(OSError) as caught, limit_file_size(1000):
        save_tensors({"weight": torch.ones(1000)}, tmp_path / "a.safetensors", {})
    assert caught.value.errno == errno.EFBIG and not list(tmp_path.iterdir())


def test_replaced_file_keeps_its_mode(tmp_path):
    (path := tmp_path / "a").touch(0o600)
    write_file(path, "new")
    assert get_mode(path) == 0o600


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("argument", ["--version", "--help"])
def test_full_standard_output_gives_one_message(argument):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-m", "egoground", argument]
        result = subprocess.run(
            command, stdout=full_device, stderr=subprocess.PIPE, text=True, env=environment
        )
    assert result.returncode == 2
    [message] = result.stderr.splitlines()
    assert message.startswith("egoground: Cannot write standard output")


def test_replace_file_rejects_edited_and_foreign_files(tmp_path):
    def write_output(filename, content):
        with acquire_output_directory(tmp_path / "run.json", exclusive=False) as directory:
            directory.check_unmodified("later.json")
            with directory.replace_file(filename) as path:
                write_file(path, content)

    write_output("a.json", "first")
    write_output("a.json", "second")
    (tmp_path / "a.json").write_text("edited")
    with pytest.raises(InputError, match=r"a\.json was edited"):
        write_output("a.json", "third")
    (tmp_path / "later.json").write_text("foreign")
    with pytest.raises(InputError, match=r"later\.json was edited or was not written"):
        write_output("later.json", "first")
    assert [(tmp_path / name).read_text() for name in ("a.json", "later.json")] == [
        "edited",
        "foreign",
    ]


def test_cache_entries_are_owner_only_in_an_existing_directory(tmp_path):
    tmp_path.chmod(0o755)
    (old_entry := tmp_path / f"scene-{compute_digest('old')}.egocache").touch()
    (user_file := tmp_path / "notes.txt").touch()
    for path in (old_entry, user_file):
        path.chmod(0o644)
    DiskCache(tmp_path).put("scene", compute_digest("new"), 1)
    assert [get_mode(path) for path in tmp_path.glob("*.egocache")] == [0o600, 0o600]
    assert (get_mode(tmp_path), get_mode(user_file)) == (0o755, 0o644)


def test_cache_clear_deletes_only_entries(cache_directory, capsys):
    DiskCache(cache_directory).put("scene", compute_digest("key"), 1)
    (cache_directory / f".{'0' * 32}.egocache").touch()
    user_files = {cache_directory / name for name in ("thesis.egocache", "notes.json")}
    for path in user_files:
        path.write_text(json.dumps("mine"))
    statuses = [main(["cache"]), main(["cache", "clear"]), main(["cache"])]
    assert statuses == [0, 0, 0] and set(cache_directory.iterdir()) == user_files
    summaries = [line.split(": ")[1] for line in capsys.readouterr().out.splitlines()]
    assert summaries == ["2 files, 0.0 MB", "deleted 2 files, 0.0 MB", "0 files, 0.0 MB"]
