"""Template-based generation of referring expressions that each identify one object."""

from egoground.language.generation.generator import Description, generate_descriptions
from egoground.language.generation.scene import SceneObjects

__all__ = ["Description", "SceneObjects", "generate_descriptions"]
