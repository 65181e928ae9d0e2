import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from scipy import sparse

from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.utils.cache.keys import compute_digest
from egoground.utils.cache.store import DiskCache, get_user_cache

pytestmark = pytest.mark.usefixtures("cache_directory")

KEY = compute_digest("key")


def test_all_record_types_round_trip(tmp_path):
    matrix = sparse.random_array((5, 7), density=0.3, format="csc", rng=0)
    builtins = [None, True, 2**70, -np.inf, "椅子\udc80", ("list", []), {(1, 2): frozenset("a")}]
    arrays = [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 3), bool), np.array(["a", "bé"])]
    boxes = Boxes.from_nine(np.arange(9.0))
    cache = DiskCache(tmp_path)
    cache.put("test", KEY, (builtins, arrays, np.float32(2), matrix, torch.eye(2), boxes))

    record = DiskCache(tmp_path).get("test", KEY)
    assert record[0] == builtins
    for actual, expected in zip(record[1], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable
    assert repr(record[2]) == repr(np.float32(2))
    assert record[3].format == "csc" and (record[3] != matrix).nnz == 0
    assert torch.equal(record[4], torch.eye(2))
    np.testing.assert_array_equal(record[5].compute_corners(), boxes.compute_corners())


@dataclass
class ExternalDataclass:
    value: int


@pytest.mark.parametrize("record", [print, ExternalDataclass(1), np.array([{}])])
def test_unsupported_record_is_returned_but_not_stored(record, tmp_path, caplog):
    result = DiskCache(tmp_path).get_or_compute("test", KEY, lambda: record)
    assert result is record
    assert not list(tmp_path.iterdir()) and "cannot be stored" in caplog.text


@pytest.mark.parametrize(
    "callee", [("os", "mkdir"), ("egoground.utils.cache.store", "get_user_cache"), ("this", "s")]
)
def test_reading_entry_neither_calls_functions_nor_imports(callee, tmp_path):
    arguments = [["tuple", ["path", str(tmp_path / "created")]]] if callee[0] == "os" else []
    tree = ["dataclass", *callee, ["dict", ["list", arguments]]]
    with ZipFile(tmp_path / f"test-{KEY}.egocache", "w") as archive:
        archive.writestr("record.json", json.dumps(["egoground-cache", 1, KEY, tree]))
    assert DiskCache(tmp_path).get("test", KEY) is None
    assert not (tmp_path / "created").exists() and "this" not in sys.modules


def test_truncation_or_bit_flip_never_returns_wrong_record(tmp_path):
    cache, expected = DiskCache(tmp_path), {"name": "chair", "array": np.arange(20.0).reshape(4, 5)}
    cache.put("test", KEY, expected)
    [path] = tmp_path.iterdir()
    content, miss_count = path.read_bytes(), 0
    for offset in range(len(content)):
        flipped_content = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for corrupt_content in (content[:offset], flipped_content):
            path.write_bytes(corrupt_content)
            record = cache.get("test", KEY)
            miss_count += record is None
            assert record is None or repr(record) == repr(expected)
    assert miss_count > 1.5 * len(content)


def test_entry_with_other_key_or_version_is_a_miss(tmp_path, monkeypatch):
    cache, other_key = DiskCache(tmp_path), compute_digest("other")
    cache.put("test", KEY, 1)
    shutil.copy(tmp_path / f"test-{KEY}.egocache", tmp_path / f"test-{other_key}.egocache")
    assert (cache.get("test", KEY), cache.get("test", other_key)) == (1, None)
    monkeypatch.setattr("egoground.utils.cache.records.VERSION", 2)
    assert cache.get("test", KEY) is None


def test_eviction_is_least_recently_used_and_ignores_other_files(tmp_path):
    cache, keys = DiskCache(tmp_path, limit_bytes=36_000), list(map(compute_digest, range(5)))
    unrelated_file = tmp_path / "thesis.egocache"
    stale_temp_file, new_temp_file = (tmp_path / f".{digit * 32}.egocache" for digit in "01")
    for path in (unrelated_file, stale_temp_file, new_temp_file):
        path.write_bytes(bytes(50_000))
    for path in (unrelated_file, stale_temp_file):
        os.utime(path, (0, 0))
    for timestamp, key in enumerate(keys[:3]):
        cache.put("test", key, np.zeros(10_000, np.uint8))
        os.utime(tmp_path / f"test-{key}.egocache", (timestamp, timestamp))
    cache.get("test", keys[0])
    cache.put("test", keys[3], np.zeros(10_000, np.uint8))
    cache.put("test", keys[4], np.zeros(40_000, np.uint8))  # exceeds the limit on its own
    assert [cache.get("test", key) is not None for key in keys] == [True, False, True, True, False]
    assert unrelated_file.exists() and new_temp_file.exists() and not stale_temp_file.exists()


def test_unwritable_cache_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache")
    records = [cache.get_or_compute("test", compute_digest(name), lambda: 7) for name in "abc"]
    assert records == [7, 7, 7]
    assert len(caplog.records) == 1 and "EGOGROUND_CACHE" in caplog.text


def test_environment_sets_directory_and_limit_or_disables_cache(cache_directory, monkeypatch):
    monkeypatch.setenv("EGOGROUND_CACHE_GB", "0.5")
    assert (get_user_cache().directory, get_user_cache().limit_bytes) == (cache_directory, 5e8)
    for invalid_limit in ("lots", "-1", "nan"):
        monkeypatch.setenv("EGOGROUND_CACHE_GB", invalid_limit)
        with pytest.raises(InputError, match="EGOGROUND_CACHE_GB"):
            get_user_cache()
    monkeypatch.setenv("EGOGROUND_CACHE", "off")
    get_user_cache().put("test", KEY, 1)
    assert get_user_cache().get_or_compute("test", KEY, lambda: 2) == 2


def test_concurrent_processes_read_correct_records_during_eviction(cache_directory):
    program = """
import sys, numpy as np
from egoground.utils.cache.keys import compute_digest
from egoground.utils.cache.store import get_user_cache
print(flush=True), input()
for value in np.random.default_rng(int(sys.argv[1])).integers(12, size=400).tolist():
    key = compute_digest(value)
    record = get_user_cache().get_or_compute("test", key, lambda: np.full(10_000, value))
    assert record.shape == (10_000,) and (record == value).all()
"""
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options["env"] = os.environ | {"EGOGROUND_CACHE_GB": "0.0005"}
    workers = [subprocess.Popen([sys.executable, "-c", program, seed], **options) for seed in "01"]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:  # releases both from the barrier
        os.write(worker.stdin.fileno(), b"\n")
    outputs = [(worker.communicate()[1], worker.returncode) for worker in workers]
    assert outputs == [(b"", 0)] * 2
    assert 0 < sum(path.stat().st_size for path in cache_directory.iterdir()) <= 500_000


def test_digest_distinguishes_inputs_with_equal_bytes():
    zeros = np.zeros(4, np.int32)
    cases = [(zeros,), (zeros.reshape(2, 2),), (zeros.view("f4"),), (b"a", b"b"), (b"ab",), ("ab",)]
    assert len({compute_digest(*parts) for parts in cases}) == len(cases)
