"""The viewer's control panel and its event handlers."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from html import escape
from typing import Any

import numpy as np
import viser

from egoground.errors import InputError
from egoground.grounders.answer import Answer
from egoground.grounders.base import SUPPORTING_FRAME_COUNT, Grounder, Scene
from egoground.rgbd.visibility import select_best_views
from egoground.utils.logging import logger
from egoground.visualization.drawing import (
    BoxAnnotation,
    annotate_anchors,
    annotate_candidates,
    select_annotations,
)
from egoground.visualization.overlay import draw_view
from egoground.visualization.point_cloud import fuse_scene_cloud
from egoground.visualization.text import format_box_params, format_parse_notes
from egoground.visualization.viewer.proxy_displacement import ProxyDisplacement
from egoground.visualization.viewer.scene_graph import PointLayer, SceneGraph, remove_handles

ROOM_MODE, CLUSTERS_MODE, DISPLACED_MODE = "room", "clusters, before", "clusters, after"
FRAME_SIZE_PX = (480, 360)
MAX_LOADED_MODELS = 2

ModelLoader = Callable[[str], tuple[Grounder[Any], Scene]]
"""Maps a model name to its grounder and that grounder's encoding of the capture."""

# viser's client throttles all controls together to one message per 50 ms, and keeps only the
# latest. The events of a viser form therefore overwrite pending keystrokes, and the server reads a
# truncated sentence. This handler instead clicks the button once the throttle has sent them.
_ENTER_KEY_SCRIPT = """
document.onkeydown = ({key, target, isComposing}) => {
  const label = target.closest("div:has(label)")?.querySelector("label").textContent;
  if (key !== "Enter" || isComposing || !target.matches("input") || label !== "Sentence") return;
  const buttons = [...document.querySelectorAll("button")];
  setTimeout(() => buttons.find((button) => button.textContent === "Locate").click(), 60);
};
"""


class Viewer:
    """The viewer's state, shared by all browser tabs. One worker thread handles events in order."""

    def __init__(
        self,
        server: viser.ViserServer,
        load_model: ModelLoader,
        model_names: Sequence[str],
        top: int = 10,
    ) -> None:
        """Build the panel on `server`, and load `model_names[0]`."""
        self.server, self.model_names, self.top = server, tuple(model_names), top
        self.load_model = lru_cache(MAX_LOADED_MODELS)(load_model)
        self.executor = ThreadPoolExecutor(1)
        self.answer: Answer | None = None
        self.candidate_buttons: list[Any] = []
        self.frame_images: list[Any] = []

        gui: Any = server.gui  # mypy infers the properties of viser's handles as read-only
        self.sentence_input = gui.add_text("Sentence", "", hint="Such as: the chair by the window")
        locate_button = gui.add_button("Locate")
        # viser inserts HTML with innerHTML, which runs event handlers but not <script> elements.
        gui.add_html(f'<img hidden src="data:," onerror="{escape(_ENTER_KEY_SCRIPT)}">')
        self.model_dropdown = gui.add_dropdown("Model", self.model_names)
        self.status_html = gui.add_html("")
        self.candidates_section = gui.add_folder("Candidates", visible=False)
        with gui.add_folder("Show", order=1e6) as self.display_section:
            modes = ROOM_MODE, CLUSTERS_MODE, DISPLACED_MODE
            self.points_dropdown = gui.add_dropdown("Points", modes, visible=False)
            self.displacement_html = gui.add_html("")
            self.clip_slider = gui.add_slider("Cut at (m)", 0.0, 3.0, 0.05, 2.0)
            self.cameras_checkbox = gui.add_checkbox("Cameras", True)
        self.frames_section = gui.add_folder("Supporting frames", visible=False, order=2e6)
        self._activate_model(self.model_names[0])

        locate_button.on_click(
            lambda _: self.submit_task(self._answer_sentence, self.sentence_input.value)
        )
        self._bind_control(self.model_dropdown, self._switch_model)
        for control in (self.points_dropdown, self.clip_slider, self.cameras_checkbox):
            self._bind_control(control, self._update_display)

    def submit_task(self, task: Callable[..., None], *arguments: Any) -> None:
        """Queue `task` on the worker thread. An exception is shown in the panel, not raised."""

        def run_task() -> None:
            try:
                task(*arguments)
            except InputError as error:
                self._set_status(str(error))
            except Exception as error:
                logger.exception("A viewer task failed.")
                self._set_status(f"Failed with {error!r}. The traceback is in the terminal.")

        self.executor.submit(run_task)

    def _bind_control(self, control: Any, handler: Callable[[], None]) -> None:
        """Queue `handler` when a client, not the server itself, changes `control`."""
        control.on_update(lambda event: self.submit_task(handler) if event.client else None)

    def _switch_model(self) -> None:
        name = self.model_dropdown.value
        if name == self.active_model_name or name not in self.model_names:
            return
        self._set_status(f"Loading {name} and encoding the capture. Progress is in the terminal.")
        previous_answer = self.answer
        try:
            self._activate_model(name)
        finally:
            self.model_dropdown.value = self.active_model_name
        if previous_answer is not None:
            self._answer_sentence(previous_answer.text)

    def _activate_model(self, name: str) -> None:
        self.grounder, self.scene = self.load_model(name)
        self.active_model_name = name
        clusters = self.grounder.get_point_clusters(self.scene)
        self.displacement = ProxyDisplacement(clusters) if clusters else None
        cloud = fuse_scene_cloud(self.scene, self.grounder.cache)
        self.scene_graph = graph = SceneGraph(self.server, self.scene, cloud)
        self.clip_slider.max = round(max(graph.max_corner[2], graph.clip_height_m) + 0.5, 1)
        self.clip_slider.value = round(graph.clip_height_m, 2)
        self.display_section.visible = bool(self.scene.views_room)
        self.points_dropdown.visible, self.points_dropdown.value = clusters is not None, ROOM_MODE
        self._update_display()
        self._clear_answer()
        self._set_status("Type a sentence and press Enter.")

    def _update_display(self) -> None:
        graph, displacement, mode = self.scene_graph, self.displacement, self.points_dropdown.value
        graph.clip_height_m = self.clip_slider.value
        graph.frustum_group.visible = self.cameras_checkbox.value
        self.displacement_html.content = (
            _format_paragraphs(displacement.format_summary()) if displacement else ""
        )
        if displacement is None or mode == ROOM_MODE:
            graph.set_layers(PointLayer(graph.cloud.points, graph.cloud.colors))
        else:
            graph.set_layers(*displacement.make_layers(displaced=mode == DISPLACED_MODE))

    def _answer_sentence(self, text: str) -> None:
        self._clear_answer()
        self._set_status("Locating...")
        self.answer = answer = self.grounder.locate(self.scene, text, self.top)
        if self.displacement:
            points_room = self.grounder.compute_displaced_points(self.scene, text)
            self.displacement.displaced_points_room = points_room
            self._update_display()
        if not len(answer.boxes):
            self._set_status(text, *format_parse_notes(answer), "No candidate was found.")
            return
        with self.candidates_section:
            for index, score in enumerate(answer.scores):
                button: Any = self.server.gui.add_button(f"{index + 1}: {score:.2f}")
                button.on_click(
                    lambda _, index=index: self.submit_task(self._select_candidate, answer, index)
                )
                self.candidate_buttons.append(button)
        self.candidates_section.visible = True
        self._show_candidate(answer, 0)

    def _select_candidate(self, answer: Answer, index: int) -> None:
        if answer is self.answer:  # a click is stale if a newer sentence was queued before it
            self._show_candidate(answer, index)
            self.scene_graph.look_at(answer.boxes[index].transform(self.scene.T_room_world))

    def _show_candidate(self, answer: Answer, index: int) -> None:
        answer_room = answer.transform(self.scene.T_room_world)
        candidates, anchors = annotate_candidates(answer_room), annotate_anchors(answer_room)
        selection = candidates[index]
        default_labels = {annotation.label for annotation in select_annotations(answer_room)}
        visible_candidates = [
            candidate
            for candidate in candidates
            if candidate.label in default_labels or candidate is selection
        ]

        def handle_click(candidate: BoxAnnotation) -> None:
            self.submit_task(self._select_candidate, answer, candidates.index(candidate))

        views = select_best_views(self.scene.views_room, selection.box, SUPPORTING_FRAME_COUNT)
        overlays = [*anchors, selection] if index == 0 else [selection]
        images = [np.asarray(draw_view(view, overlays, FRAME_SIZE_PX)) for view in views]
        self.scene_graph.set_annotations([*visible_candidates, *anchors], selection, handle_click)
        self.scene_graph.highlight_frustums(views)
        remove_handles(self.frame_images)
        with self.frames_section:
            self.frame_images += [
                self.server.gui.add_image(image, label=f"Frame {view.name}", format="jpeg")
                for view, image in zip(views, images, strict=True)
            ]
        self.frames_section.visible = bool(views)
        for button_index, button in enumerate(self.candidate_buttons):
            button.color = "blue" if button_index == index else "gray"
        box_text = f"Candidate {index + 1}: {'; '.join(format_box_params(answer, index))}"
        self._set_status(answer.text, *format_parse_notes(answer), box_text)

    def _clear_answer(self) -> None:
        self.answer = None
        self.candidates_section.visible = self.frames_section.visible = False
        remove_handles(self.candidate_buttons)
        remove_handles(self.frame_images)
        self.scene_graph.clear_annotations()

    def _set_status(self, *lines: str) -> None:
        self.status_html.content = _format_paragraphs(*lines)


def _format_paragraphs(*lines: str) -> str:
    """Return `lines` as escaped HTML. viser's Markdown would evaluate braces in a sentence."""
    style = "margin: 0 .9em .4em; font-size: .85em; overflow-wrap: anywhere"
    return "".join(f'<p dir="auto" style="{style}">{escape(line)}</p>' for line in lines)
