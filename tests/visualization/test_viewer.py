import signal
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import viser
from viser.transforms import SO3
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import egoground
from egoground.cli import main
from egoground.errors import InputError
from egoground.grounders.network import NetworkGrounder
from egoground.networks.backbones.text import TextEncoder
from egoground.visualization.viewer.app import CLUSTERS_MODE, DISPLACED_MODE, Viewer
from egoground.visualization.viewer.proxy_displacement import UNCLUSTERED_COLOR, ProxyDisplacement
from egoground.visualization.viewer.server import LocalServer
from support.browser import TIMEOUT_S, open_browser_page, take_screenshot
from support.fakes import make_scan_from_views, render_test_room
from support.known_scene import INJECTION_TEXT, match_dominant_channel
from support.tiny_networks import make_synthetic_tokens, make_tiny_network, perturb_weights

pytestmark = pytest.mark.usefixtures("cache_directory")

CANVAS_REGION = {"x": 0, "y": 150, "width": 600, "height": 550}


@pytest.fixture
def make_proxy_grounder(monkeypatch):
    def tokenize_texts(_encoder, texts):
        return make_synthetic_tokens([3 + len(texts[0]) % 9])

    def make_grounder(preset):
        network = make_tiny_network(preset)
        perturb_weights(network.proxy, scale=1)
        return NetworkGrounder(network, "cpu")

    monkeypatch.setattr(TextEncoder, "tokenize", tokenize_texts)
    return make_grounder


@pytest.fixture
def page():
    with open_browser_page() as page:
        yield page
        assert not page.errors


@pytest.fixture
def viewer(page, grounder, make_proxy_grounder):
    """A viewer of the test room that is open and rendered in `page`."""

    def load_model(name):
        if name == "broken":
            raise InputError("The download failed.")
        model = grounder if name == "default" else make_proxy_grounder(name)
        return model, model.encode(make_scan_from_views(render_test_room()[0]))

    with LocalServer(0) as server:
        viewer = Viewer(server, load_model, ["default", "broken", "proxy"], top=3)
        page.goto(f"{server.url}/?fixedDpr=0.4")  # software rendering is slow at full resolution
        wait_until_rendered(page, lambda image: match_dominant_channel(image, 0).sum() > 500)
        yield viewer
        assert all(url.startswith((server.url, "blob:", "data:")) for url in page.requests)


def wait_until(page, condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {TIMEOUT_S} s."
        page.wait_for_timeout(20)


def wait_until_rendered(page, condition):
    """Return the first screenshot of the 3D view that satisfies `condition`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not condition(image := take_screenshot(page, clip=CANVAS_REGION).astype(int)):
        assert time.monotonic() < deadline, f"The image is not as expected after {TIMEOUT_S} s."
    return image


def match_green(image):
    return image[..., 1] > image[..., [0, 2]].max(axis=-1) + 60


def get_input(page, label):
    return page.locator(f"xpath=//label[.='{label}']/following::input[1]")


def submit_sentence(page, text):
    get_input(page, "Sentence").fill(text)
    page.keyboard.press("Enter")


def select_option(page, label, option):
    get_input(page, label).click()
    page.get_by_role("option", name=option).click()


def click_point(page, camera, point_room):
    """Click once on `point_room`, as soon as the cursor shows that its node is mounted."""
    canvas = page.locator("canvas[data-engine]")  # three.js's, not the 2D overlay
    bounds = canvas.bounding_box()
    x, y, z = SO3(camera.wxyz).inverse() @ (point_room - camera.position)
    focal_px = bounds["height"] / 2 / np.tan(camera.fov / 2)
    position_px = bounds["width"] / 2 + focal_px * x / z, bounds["height"] / 2 + focal_px * y / z

    def is_clickable():
        page.mouse.move(*position_px)
        return canvas.evaluate("(canvas) => canvas.style.cursor") == "pointer"

    wait_until(page, is_clickable)
    page.mouse.click(*position_px)


def test_viewer_renders_answer_and_handles_clicks(page, viewer):
    assert not page.locator("[class*=icon-share]").count()
    assert page.locator("[class*=icon-adjustments]").count()  # the selector does match icons

    submit_sentence(page, "the chair near the cabinet")
    page.get_by_text("Candidate 1: id").wait_for()
    page.get_by_text("Frame ").first.wait_for()
    image = wait_until_rendered(page, lambda image: match_green(image).sum() > 300)
    masks = match_green(image), match_dominant_channel(image, 0)
    box_px, chair_px = (np.argwhere(mask).mean(axis=0) for mask in masks)
    assert np.linalg.norm(box_px - chair_px) < 40
    handles = viewer.scene_graph.annotation_handles
    assert "cabinet" in [getattr(handle, "text", None) for handle in handles]

    # The server's copy of the camera changes before the browser's, which decides what a click hits.
    [client] = viewer.server.get_clients().values()
    reported_targets = [np.full(3, np.inf)]

    @client.camera.on_update
    async def record_target(camera):
        reported_targets.append(camera.look_at)

    def wait_until_camera_target(point_room):
        wait_until(page, lambda: np.allclose(reported_targets[-1], point_room, atol=1e-3))

    centers_room = viewer.answer.boxes.transform(viewer.scene.T_room_world).center
    page.get_by_role("button", name="2: ").click()
    page.get_by_text("Candidate 2: id").wait_for()
    wait_until_camera_target(centers_room[1])

    click_point(page, client.camera, centers_room[0])
    page.get_by_text("Candidate 1: id").wait_for()
    wait_until_camera_target(centers_room[0])

    frustum = max(
        viewer.scene_graph.frustums.values(),
        key=lambda frustum: np.linalg.norm(frustum.position - client.camera.position),
    )
    click_point(page, client.camera, frustum.position + SO3(frustum.wxyz) @ np.array([0, 0, 0.05]))
    wait_until(page, lambda: np.linalg.norm(client.camera.position - frustum.position) < 0.3)


def test_viewer_receives_complete_sentence_and_escapes_it(page, viewer):
    # Keystrokes without delay are still pending in viser's throttle when Enter is pressed.
    get_input(page, "Sentence").press_sequentially("the red chair\n")
    page.get_by_text("Candidate 1: id").wait_for()
    assert viewer.answer.text == "the red chair"

    submit_sentence(page, "123")
    page.get_by_text("'123'").wait_for()
    assert viewer.answer is None
    submit_sentence(page, INJECTION_TEXT)
    page.get_by_text(INJECTION_TEXT, exact=True).wait_for()
    assert page.evaluate("window.ran") is None


def test_viewer_switches_models_and_shows_displaced_points(page, viewer):
    submit_sentence(page, "the chair")
    page.get_by_text("Candidate 1: id").wait_for()
    select_option(page, "Model", "broken")
    page.get_by_text("The download failed.").wait_for()
    assert viewer.model_dropdown.value == "default"

    select_option(page, "Model", "proxy")
    page.get_by_text("points moved, by up to").wait_for()
    page.get_by_text("Candidate 1: center").wait_for()
    graph, displacement = viewer.scene_graph, viewer.displacement
    for mode, expected_points in (
        (CLUSTERS_MODE, displacement.clusters.points_room),
        (DISPLACED_MODE, displacement.displaced_points_room),
    ):
        old_handle = graph.layer_handles[0]
        select_option(page, "Points", mode)
        wait_until(page, lambda old=old_handle: all(new is not old for new in graph.layer_handles))
        viewer.executor.submit(lambda: None).result()  # waits for the running handler
        np.testing.assert_array_equal(
            graph.layer_handles[0].points,
            expected_points[expected_points[:, 2] <= graph.clip_height_m],
        )


@pytest.mark.parametrize("preset", ["proxy", "proxy-released"])
def test_displaced_layer_depends_on_sentence_and_moves_only_clusters(preset, make_proxy_grounder):
    grounder = make_proxy_grounder(preset)
    # The released form deletes most points that it moves. With these views, some remain.
    views = [render_test_room()[0][index] for index in (0, 2, 3, 5)]
    scene = grounder.encode(make_scan_from_views(views))
    clusters = grounder.get_point_clusters(scene)
    displacement, layers = ProxyDisplacement(clusters), []
    for text in ("the chair", "a blue cabinet"):
        displacement.displaced_points_room = grounder.compute_displaced_points(scene, text)
        layers.append(displacement.make_layers(displaced=True)[0])
    assert not np.array_equal(layers[0].points_room, layers[1].points_room)
    is_displaced = (layers[1].points_room != clusters.points_room[clusters.keep_indices]).any(1)
    is_unclustered = (layers[1].colors == UNCLUSTERED_COLOR).all(axis=1)
    assert is_displaced.any() and np.array_equal(is_displaced, ~is_unclustered)
    assert (len(is_displaced) < len(clusters.points_room)) == (preset == "proxy-released")


def test_local_server_rejects_foreign_origins_and_opens_no_tunnel(monkeypatch):
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *_: pytest.fail("opened a tunnel"))
    with LocalServer(0) as server:
        share_url = server.request_share_url()
        assert server.get_host() == "127.0.0.1" and share_url is None
        websocket_url = server.url.replace("http", "ws")
        options = {"subprotocols": [f"viser-v{viser.__version__}"], "proxy": None}
        with connect(websocket_url, origin=server.url, **options) as websocket:
            message = websocket.recv(30)
        assert message
        for origin in ("https://site.invalid", "http://localhost.site.invalid", "null"):
            with pytest.raises(InvalidStatus, match="403"):
                connect(websocket_url, origin=origin, **options)


def test_view_command_prints_url_and_exits_on_sigint(grounder, capture, tiny_detector):
    grounder.encode(egoground.open_scan(capture))
    with subprocess.Popen(
        [sys.executable, "-m", "egoground", "view", "--model", tiny_detector, capture, "--port=0"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # ignored in the background
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            html = build_opener(ProxyHandler({})).open(url, timeout=30).read()
        finally:
            process.send_signal(signal.SIGINT)
        exit_status, remaining_output = process.wait(30), process.stdout.read()
    assert b"<html" in html
    assert (exit_status, remaining_output) == (0, "")


@pytest.mark.parametrize("flags", [["--port", "70000"], ["--top", "0"], ["--model", "no such"]])
def test_view_command_rejects_invalid_flags(flags, capture, capsys):
    exit_status = main(["view", str(capture), "--port", "0", *flags])
    stdout, stderr = capsys.readouterr()
    assert (exit_status, stdout) == (2, "")
    assert stderr.splitlines()[-1].startswith("egoground: ")
