"""Names and locations of the annotation files under a data root."""

from pathlib import Path

from egoground.errors import InputError

SENTENCE_SETS = {
    "full": ("vg", "full_vg"),
    "mini": ("mini_vg",),
    "complex": ("vg_all", "full_vg_all"),
}
"""Filename suffixes of each sentence set, with the current release's first."""

_ANNOTATION_DIRECTORIES = ("", "embodiedscan", "embodiedscan-v1", "embodiedscan-v2")


def get_infos_filename(split: str) -> str:
    return f"embodiedscan_infos_{split}.pkl"


def sentences_name(split: str, sentences: str = "full") -> str:
    """Return the filename of the sentence set `sentences` ("full", "mini" or "complex")."""
    return f"embodiedscan_{split}_{SENTENCE_SETS[sentences][0]}.json"


def find_infos(root: Path, split: str, annotations: Path | None = None) -> Path:
    """Return the info file of `split` in the directory `annotations`, or else under `root`."""
    if annotations:
        directories = [annotations.expanduser()]
    else:
        directories = [root / name for name in _ANNOTATION_DIRECTORIES]
    filename, pattern = get_infos_filename(split), get_infos_filename("*")
    for directory in directories:
        if (directory / filename).is_file():
            return directory / filename
    alternatives = sorted(
        path.name for directory in directories for path in directory.glob(pattern)
    )
    raise InputError(
        f"{directories[0]} has no {filename}{_format_alternatives(alternatives)}. Check the data "
        "root and the split, or pass the directory of the info files as --annotations."
    )


def find_sentences(directory: Path, split: str, sentences: str | Path) -> Path:
    """Resolve `sentences`, which is a path or a key of `SENTENCE_SETS` to find in `directory`."""
    set_names = ", ".join(SENTENCE_SETS)
    if not (isinstance(sentences, str) and sentences in SENTENCE_SETS):
        if (path := Path(sentences).expanduser()).is_file():
            return path
        raise InputError(f"There is no sentence file {path}. Pass a file, or one of {set_names}.")
    for suffix in SENTENCE_SETS[sentences]:
        for prefix in ("embodiedscan", "embodiedscan_infos"):
            if (path := directory / f"{prefix}_{split}_{suffix}.json").is_file():
                return path
    alternatives = sorted(path.name for path in directory.glob("*vg*.json"))
    raise InputError(
        f"{directory} has no {sentences_name(split, sentences)}"
        f"{_format_alternatives(alternatives)}. Set --sentences to {set_names} or a file."
    )


def _format_alternatives(filenames: list[str]) -> str:
    return f" (only {', '.join(filenames)})" if filenames else ""
