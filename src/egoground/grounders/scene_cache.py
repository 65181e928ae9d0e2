"""Caching of encoded scenes."""

from collections.abc import Callable
from typing import TypeVar

from egoground.grounders.base import Grounder
from egoground.rgbd.scan import Scan
from egoground.utils.cache.code_fingerprint import compute_code_fingerprint
from egoground.utils.cache.keys import compute_digest

SceneT = TypeVar("SceneT")

_READER_PACKAGE = "egoground.io"
"""Frames are decoded by callbacks from this package, which a grounder's imports do not reach."""


def get_or_encode_scene(
    grounder: Grounder, scan: Scan, settings: object, encode_scan: Callable[[], SceneT]
) -> SceneT:
    """Return the scene of `scan` from `grounder.cache`, or call `encode_scan` and store its result.

    The `repr` of `settings` must change with the weights and with each option that encoding reads.
    """
    cache = grounder.cache
    if cache.directory is None:
        return encode_scan()
    modules = (_READER_PACKAGE, *grounder.get_source_modules())
    scan_fingerprint = scan.compute_fingerprint()
    key = compute_digest(
        compute_code_fingerprint(*modules, cache=cache), settings, scan_fingerprint
    )
    scene = cache.get("scene", key)
    if scene is None:
        scene = encode_scan()
        if scan.compute_fingerprint() == scan_fingerprint:  # a recorder may still be writing
            cache.put("scene", key, scene)
    return scene
