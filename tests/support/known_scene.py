"""A scene and answers built from ground-truth boxes, and color masks to check their rendering."""

import numpy as np

from egoground.grounders.answer import Anchor, Answer, ParseResult
from egoground.grounders.base import Scene
from support.fakes import T_WORLD_ROOM, render_test_room

INJECTION_TEXT = (
    '../../</script><img src=x onerror="window.ran=1"> {1+1} ${data} $script <!-- chair'
)


def make_reference_scene():
    T_room_world = np.linalg.inv(T_WORLD_ROOM)
    return Scene(T_room_world, [view.transform(T_room_world) for view in render_test_room()[0]])


def make_reference_answer(
    text="the chair by the cabinet", status="found", matches=1, noun="cabinet"
):
    """Return an answer that ranks the chair first and the cabinet, also its anchor, second."""
    views, boxes = render_test_room()
    reading = ParseResult(status, text, matches, (Anchor(noun, "near", boxes[1]),))
    frame_names = tuple(view.name for view in views[:2])
    return Answer(text, boxes, np.array([0.8, 0.2]), frames=frame_names, reading=reading)


def match_color(rgb, color, tolerance=12):
    """Return the mask of pixels that are within `tolerance` of `color` in every channel."""
    return np.abs(np.asarray(rgb, int) - color).max(axis=-1) <= tolerance


def match_dominant_channel(rgb, channel):
    """Return the mask of the red chair (`channel=0`) or the blue cabinet (`channel=2`)."""
    return rgb[..., channel] > 2.5 * np.delete(rgb, channel, axis=-1).max(axis=-1) + 10
