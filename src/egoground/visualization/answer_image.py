"""The image of an answer: its supporting views beside a floor plan."""

import io
from weakref import WeakKeyDictionary

from PIL import Image, ImageDraw, ImageOps

from egoground.grounders.answer import Answer
from egoground.grounders.base import Scene
from egoground.rgbd.point_cloud import PointCloud
from egoground.visualization.drawing import BACKGROUND_COLOR, TEXT_COLOR, select_annotations
from egoground.visualization.floor_plan import FloorPlan
from egoground.visualization.fonts import truncate_text
from egoground.visualization.overlay import draw_view
from egoground.visualization.point_cloud import fuse_scene_cloud
from egoground.visualization.text import format_status

# Sizes are for 2x supersampling, because Pillow does not antialias lines.
TILE_SIZE_PX = (960, 720)
GAP_PX = 16
HEADER_HEIGHT_PX = 150
FLOOR_PLAN_SIZE_PX = 2 * TILE_SIZE_PX[1] + GAP_PX
SUBTITLE_COLOR = (95, 98, 105)


class AnswerRenderer:
    """Renders the answers of one scene. The floor plan is rasterized once, from `cloud`."""

    def __init__(self, scene: Scene, cloud: PointCloud) -> None:
        # No reference to `scene` is stored: it is a weak key of `_renderers`.
        self.T_room_world = scene.T_room_world
        self.views_by_name = {view.name: view for view in scene.views_room}
        self.floor_plan = FloorPlan(scene, cloud, FLOOR_PLAN_SIZE_PX)

    def render_image(self, answer: Answer) -> Image.Image:
        annotations = select_annotations(answer.transform(self.T_room_world))
        views = [self.views_by_name[name] for name in answer.frames[:4]]
        stride_x, stride_y = (side + GAP_PX for side in TILE_SIZE_PX)
        floor_plan_x = GAP_PX + (len(views) + 1) // 2 * stride_x
        width = floor_plan_x + FLOOR_PLAN_SIZE_PX + GAP_PX
        height = HEADER_HEIGHT_PX + FLOOR_PLAN_SIZE_PX + GAP_PX
        canvas = Image.new("RGB", (width, height), BACKGROUND_COLOR)
        overlays = [annotation for annotation in annotations if annotation.role != "runner-up"]
        for index, view in enumerate(views):
            tile = draw_view(view, overlays, TILE_SIZE_PX)
            origin = GAP_PX + index // 2 * stride_x, HEADER_HEIGHT_PX + index % 2 * stride_y
            canvas.paste(ImageOps.pad(tile, TILE_SIZE_PX, color=BACKGROUND_COLOR), origin)
        floor_plan = self.floor_plan.draw_annotations(annotations)
        canvas.paste(floor_plan, (floor_plan_x, HEADER_HEIGHT_PX))

        draw = ImageDraw.Draw(canvas)
        title, font = truncate_text(answer.text, 56, width - 2 * GAP_PX)
        draw.text((GAP_PX, 16), title, TEXT_COLOR, font)
        subtitle, font = truncate_text(format_status(answer), 36, width - 2 * GAP_PX)
        draw.text((GAP_PX, 92), subtitle, SUBTITLE_COLOR, font)
        return canvas.reduce(2)

    def render_png(self, answer: Answer) -> bytes:
        buffer = io.BytesIO()
        self.render_image(answer).save(buffer, "PNG", compress_level=2)
        return buffer.getvalue()


_renderers: WeakKeyDictionary[Scene, AnswerRenderer] = WeakKeyDictionary()


def render_answer_png(scene: Scene, answer: Answer) -> bytes:
    """Render `answer`, in the world frame, as the PNG that `locate --out` writes.

    The first call for a `scene` fuses its point cloud and rasterizes the floor plan, which later
    calls reuse until `scene` is garbage-collected.
    """
    if scene not in _renderers:
        _renderers[scene] = AnswerRenderer(scene, fuse_scene_cloud(scene))
    return _renderers[scene].render_png(answer)
