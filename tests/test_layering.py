"""Imports between packages and sub-packages are acyclic and follow `LAYERS`."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import egoground

SOURCE_DIRECTORY = Path(egoground.__file__).parent
# Each unit (a package, sub-package or module) imports only from earlier units. A module belongs to
# the unit with the longest matching name.
LAYERS = """
    errors utils utils.cache geometry ops.cpu ops.triton ops rgbd align
    io io.parsing io.validation io.formats io.formats.frame_directory
    io.frame_sampling io.arrays io.open_scan
    language language.parser language.spatial
    networks.config networks.cpu_inference networks.backbones networks.backbones.owlvit networks
    networks.proxy_transformation networks.spatio_aware networks.decoder networks.grounding
    networks.losses networks.detection networks.lifted networks.network networks.checkpoints
    grounders grounders.open_vocab grounders.network ensemble grounders.registry
    synth.mesh synth.textures synth.shapes synth.materials synth.wall_fixtures
    synth.procedural synth
    visualization visualization.viewer benchmark training language.generation
    datagen datagen.llm_rewrite cli __init__ __main__
""".split()


def get_module_name(path):
    return ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts)


def get_unit(module):
    return max((unit for unit in LAYERS if f"{module}.".startswith(f"{unit}.")), key=len)


def iterate_imported_names(path):
    """Yield every dotted name that `path` imports, including imports inside functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def build_import_graph():
    paths = {get_module_name(path): path for path in SOURCE_DIRECTORY.rglob("*.py")}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for name in iterate_imported_names(path):
            package, _, name = name.partition(".")
            if package == "egoground" and name:
                parent = name.rpartition(".")[0]
                candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__", "__init__")
                graph[module].add(next(filter(paths.__contains__, candidates)))
    return graph


def test_every_package_has_a_layer():
    initializers = SOURCE_DIRECTORY.glob("*/**/__init__.py")
    assert {get_module_name(path.parent) for path in initializers} <= set(LAYERS)


def test_no_module_imports_from_a_later_layer():
    violations = [
        (module, dependency)
        for module, dependencies in build_import_graph().items()
        for dependency in dependencies
        if LAYERS.index(get_unit(dependency)) > LAYERS.index(get_unit(module))
    ]
    assert violations == []


def test_module_imports_are_acyclic():
    graph = build_import_graph()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_cli_import_loads_no_heavy_library():
    program = "import sys, egoground.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "torch", "numba", "scipy", "transformers"} & set(loaded)
