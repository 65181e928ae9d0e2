"""A scene given as labeled boxes, such as the output of an external 3D detector."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from egoground.geometry.boxes import Boxes


@dataclass(frozen=True, eq=False)
class ObjectList:
    """Labeled boxes in the list's world frame: Z-up, unless `up` or a floor box differs."""

    name: str
    ids: tuple[int | str, ...]
    labels: tuple[str, ...]
    boxes: Boxes
    colors: Float[np.ndarray, "objects 3"]
    """RGB in [0, 255]; NaN for an object without a color."""
    up: Float[np.ndarray, "3"] | None = None
    """The unit vector opposite to gravity, if the user declared one."""

    def __repr__(self) -> str:
        return f"ObjectList(name={self.name!r}, object_count={len(self.ids)})"
