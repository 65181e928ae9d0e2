import numpy as np

from egoground.visualization.drawing import ROLE_COLORS
from egoground.visualization.page import render_scene_page
from egoground.visualization.point_cloud import fuse_scene_cloud
from support.browser import open_browser_page, take_screenshot
from support.known_scene import (
    INJECTION_TEXT,
    make_reference_answer,
    make_reference_scene,
    match_color,
    match_dominant_channel,
)

CANVAS_REGION = {"x": 0, "y": 0, "width": 600, "height": 640}


def capture_next_frame(page):
    page.evaluate(
        "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
    )
    return take_screenshot(page, clip=CANVAS_REGION)


def compute_centroid(mask):
    assert mask.sum() > 200
    return np.argwhere(mask).mean(axis=0)


def test_scene_page_renders_cloud_and_answers_without_external_requests(tmp_path):
    scene, path = make_reference_scene(), tmp_path / "scene.html"
    answers = [make_reference_answer(), make_reference_answer(INJECTION_TEXT, noun=INJECTION_TEXT)]
    path.write_text(
        render_scene_page(INJECTION_TEXT, scene, fuse_scene_cloud(scene), answers), encoding="utf-8"
    )
    with open_browser_page() as page:
        page.goto(path.as_uri())
        initial_image = capture_next_frame(page)
        chair_px = compute_centroid(match_dominant_channel(initial_image, 0))
        box_px = compute_centroid(match_color(initial_image, ROLE_COLORS["target"]))
        assert np.linalg.norm(box_px - chair_px) < 25
        panel_image = np.asarray(take_screenshot(page))[:, 630:]
        assert match_color(panel_image, ROLE_COLORS["target"]).sum() > 200
        assert match_dominant_channel(panel_image, 0).sum() > 200

        page.mouse.move(300, 300)
        page.mouse.down()
        page.mouse.move(550, 300)
        page.mouse.up()
        rotated_image = capture_next_frame(page)
        rotated_chair_px = compute_centroid(match_dominant_channel(rotated_image, 0))
        assert np.linalg.norm(rotated_chair_px - chair_px) > 40
        box_px = compute_centroid(match_color(rotated_image, ROLE_COLORS["target"]))
        assert np.linalg.norm(box_px - rotated_chair_px) < 25

        page.get_by_role("button", name="2: 0.20").click()
        assert "size 0.70, 0.70, 0.90 m" in page.inner_text("#box-params")
        cabinet_px = compute_centroid(match_dominant_channel(capture_next_frame(page), 2))
        assert np.linalg.norm(cabinet_px - [350, 308]) < 25

        page.get_by_role("button", name=INJECTION_TEXT).click()
        assert INJECTION_TEXT in page.inner_text("#notes")
        assert page.inner_text("h1") == INJECTION_TEXT
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        assert not page.errors
        assert [url for url in page.requests if not url.startswith("data:")] == [path.as_uri()]
