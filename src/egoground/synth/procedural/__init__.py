"""Procedural models with random dimensions and materials. Units are meters; models face -y."""

from collections.abc import Callable

from numpy.random import Generator

from egoground.synth.mesh import Mesh
from egoground.synth.procedural import appliances, furniture, props, storage, wall_mounted

BUILDERS: dict[str, Callable[[Generator], Mesh]] = {
    **furniture.BUILDERS,
    **storage.BUILDERS,
    **wall_mounted.BUILDERS,
    **appliances.BUILDERS,
    **props.BUILDERS,
}
"""Mesh builder for each class name in classes.toml that has a procedural model."""
