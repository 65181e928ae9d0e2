"""Box annotations: the selection, colors and labels of an answer's boxes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float
from PIL import ImageDraw

from egoground.geometry.boxes import Boxes
from egoground.grounders.answer import Answer
from egoground.visualization.fonts import select_font

Color = tuple[int, int, int]
AnnotationRole = Literal["target", "doubted", "anchor", "runner-up"]
"""Also the suffix of GLB node names. "doubted" is the top box of an answer with no match."""
BACKGROUND_COLOR, TEXT_COLOR, OUTLINE_COLOR = (248, 248, 246), (30, 32, 36), (150, 153, 160)
ROLE_COLORS: dict[AnnotationRole, Color] = {
    "target": (20, 230, 100),
    "doubted": (255, 80, 70),
    "anchor": (60, 170, 255),
    "runner-up": (255, 190, 40),
}
MAX_RUNNERS_UP = 3


@dataclass(frozen=True, eq=False)
class BoxAnnotation:
    box: Boxes
    label: str
    role: AnnotationRole

    @property
    def color(self) -> Color:
        return ROLE_COLORS[self.role]


def annotate_candidates(answer: Answer) -> list[BoxAnnotation]:
    """Return one annotation per box of `answer`, labeled with its 1-based rank."""
    roles: list[AnnotationRole] = ["target"] * answer.matches if answer.matches else ["doubted"]
    roles += ["runner-up"] * (len(answer.boxes) - len(roles))
    return [
        BoxAnnotation(answer.boxes[index], str(index + 1), roles[index])
        for index in range(len(answer.boxes))
    ]


def annotate_anchors(answer: Answer) -> list[BoxAnnotation]:
    anchors = answer.reading.anchors if answer.reading else ()
    annotations = [BoxAnnotation(anchor.box, anchor.noun, "anchor") for anchor in anchors]
    if destination := answer.destination:
        annotations.append(BoxAnnotation(destination.box, f"to {destination.noun}", "anchor"))
    return annotations


def select_annotations(answer: Answer) -> list[BoxAnnotation]:
    """Return runners-up above 10% of the top score, anchors and targets, in drawing order."""
    candidates = annotate_candidates(answer)
    targets = [candidate for candidate in candidates if candidate.role != "runner-up"]
    runners_up = [
        candidates[index]
        for index in range(len(targets), min(len(candidates), len(targets) + MAX_RUNNERS_UP))
        if answer.scores[index] > 0.1 * answer.scores[0]
    ]
    return [*runners_up[::-1], *annotate_anchors(answer), *targets[::-1]]


def draw_label(
    draw: ImageDraw.ImageDraw,
    position_px: Float[np.ndarray, "2"],
    annotation: BoxAnnotation,
    font_size: int,
) -> None:
    """Draw the label with its lower left corner at `position_px`, clamped to the image."""
    label, font = select_font(annotation.label, font_size)
    width, height = draw.textlength(label, font) + font_size / 2, 1.3 * font_size
    max_origin_px = np.subtract(draw.im.size, [width, height])
    left, top = np.clip(position_px - [0, height], 0, max_origin_px).tolist()
    draw.rounded_rectangle((left, top, left + width, top + height), font_size / 5, annotation.color)
    draw.text((left + width / 2, top + height / 2), label, TEXT_COLOR, font, anchor="mm")
