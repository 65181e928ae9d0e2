"""Fingerprints of the code, data files and libraries that a module depends on.

The dependencies are derived from the source: the transitive imports of the module, including
imports inside functions, and the package's data files that those modules name in a string literal.
Source files are hashed as syntax trees without docstrings, so comments and formatting do not count.
The lazy exports of the top-level package are not followed; a test checks that no model uses them.
"""

import ast
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from egoground.utils.cache.keys import compute_digest
from egoground.utils.cache.store import NO_CACHE, DiskCache


@dataclass
class _ModuleSummary(ast.NodeTransformer):
    """Collects a module's imports and string literals while removing its docstrings."""

    imports: set[str] = field(default_factory=set)
    literals: set[str] = field(default_factory=set)
    """The components of its string literals, split at "/"."""
    digest: str = ""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        if isinstance(node.test, ast.Name) and node.test.id == "TYPE_CHECKING":
            node.body = []
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        self.imports.update(alias.name for alias in node.names)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        self.imports.update(f"{node.module}.{alias.name}" for alias in node.names)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str):
            self.literals.update(node.value.split("/"))
        return node


@functools.cache
def _summarize_module(source: bytes) -> _ModuleSummary:
    summary = _ModuleSummary()
    summary.digest = compute_digest(ast.dump(summary.visit(ast.parse(source))))
    return summary


class PackageSnapshot:
    """The content of a package at construction time. Its imports must be absolute."""

    def __init__(self, directory: Path) -> None:
        self.package = directory.name
        self.sources: dict[str, bytes] = {}
        """By module name."""
        self.data_digests: dict[Path, str] = {}
        """By the path of a data file or directory, relative to `directory`."""
        self._read_package(directory, self.package)
        self._digest = compute_digest(
            list(self.sources), *self.sources.values(), list(self.data_digests.items())
        )

    def compute_fingerprint(self, modules: Iterable[str], cache: DiskCache = NO_CACHE) -> str:
        """See `compute_code_fingerprint`."""
        roots = sorted(set(modules))
        key = compute_digest(roots, self._digest, _describe_environment())
        return cache.get_or_compute("code", key, lambda: self._hash_dependencies(roots))

    def find_dependencies(self, roots: Iterable[str]) -> tuple[list[str], list[Path], list[str]]:
        """Return the modules, data paths and third-party packages that `roots` depend on."""
        modules: set[str] = set()
        libraries: set[str] = set()
        literals: set[str] = set()
        pending = [module for root in roots for module in self._list_submodules(root)]
        while pending:
            if (module := pending.pop()) in modules:
                continue
            modules.add(module)
            if "." in module:
                pending.append(module.rpartition(".")[0])
            summary = _summarize_module(self.sources[module])
            literals |= summary.literals
            for name in summary.imports:
                if (top_level := name.partition(".")[0]) == self.package:
                    pending.append(name if name in self.sources else name.rpartition(".")[0])
                else:
                    libraries.add(top_level)
        data_paths = [path for path in self.data_digests if path.name in literals]
        return sorted(modules), data_paths, sorted(libraries - sys.stdlib_module_names)

    def _hash_dependencies(self, roots: list[str]) -> str:
        modules, data_paths, libraries = self.find_dependencies(roots)
        return compute_digest(
            [(module, _summarize_module(self.sources[module]).digest) for module in modules],
            [(path.as_posix(), self.data_digests[path]) for path in data_paths],
            [(library, _get_library_versions(library)) for library in libraries],
        )

    def _list_submodules(self, root: str) -> list[str]:
        if root not in self.sources:
            raise ValueError(f"{root!r} is not a module of the package {self.package}.")
        return [module for module in self.sources if f"{module}.".startswith(f"{root}.")]

    def _read_package(self, directory: Path, package: str) -> None:
        for path in _list_entries(directory):
            if path.suffix == ".py":
                module = f"{package}.{path.stem}".removesuffix(".__init__")
                self.sources[module] = path.read_bytes()
            elif (path / "__init__.py").is_file():
                self._read_package(path, f"{package}.{path.name}")
            else:
                self.data_digests[Path(*package.split(".")[1:], path.name)] = _hash_data(path)


def _list_entries(directory: Path) -> Iterator[Path]:
    names = sorted(path.name for path in directory.iterdir())
    return (directory / name for name in names if not name.startswith((".", "__pycache__")))


def _hash_data(path: Path) -> str:
    if path.is_dir():
        return compute_digest([(entry.name, _hash_data(entry)) for entry in _list_entries(path)])
    return compute_digest(path.read_bytes())


@functools.cache
def _describe_environment() -> list[str]:
    """Return the Python version and the names of all metadata directories, which hold versions.

    This takes a small fraction of the time that `importlib.metadata` needs to read the versions.
    """
    names: set[str] = set()
    for directory in sys.path:
        with suppress(OSError):
            names.update(os.listdir(directory))  # noqa: PTH208
    return [sys.version, *sorted(name for name in names if name.endswith("-info"))]


_get_distributions_by_library = functools.cache(metadata.packages_distributions)


@functools.cache
def _get_library_versions(library: str) -> list[str]:
    distributions = _get_distributions_by_library().get(library, [])
    return sorted({metadata.version(distribution) for distribution in distributions})


# Read on import, so that fingerprints describe the running code even if a file is edited later.
SNAPSHOT = PackageSnapshot(Path(__file__).parents[2])


def compute_code_fingerprint(*modules: str, cache: DiskCache = NO_CACHE) -> str:
    """Return a digest of `modules` and of the code, data and library versions that they use.

    The name of a package stands for all of its modules. Parsing takes about a second, so the
    result is stored in `cache`, keyed by the bytes of all files and by the installed libraries.
    """
    return SNAPSHOT.compute_fingerprint(modules, cache)
