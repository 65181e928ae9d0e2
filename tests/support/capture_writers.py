"""Rendered reference views, and a writer that stores them under configurable conventions."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from egoground.geometry.cameras import make_intrinsics
from egoground.geometry.transforms import make_transform
from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.render import Renderer, RenderQuality
from egoground.synth.room import Room, place, shell

T_OPENCV_OPENGL = np.diag([1.0, -1, -1, 1])
T_OPENCV_ROS = make_transform(np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]), np.zeros(3))
T_YUP_ZUP = make_transform(Rotation.from_euler("x", -90, degrees=True).as_matrix(), np.zeros(3))


@cache
def render_reference_views():
    poses = [
        look_at(
            (2.4 + 1.7 * np.cos(angle), 2 + 1.6 * np.sin(angle), 1.5 + 0.1 * np.sin(5 * angle)),
            (2.4 + 0.4 * np.sin(3 * angle), 2.2, 0.6),
        )
        for angle in np.linspace(3.4, 5.6, 7)
    ]
    return render_views(poses)


def render_views(poses):
    """Render the reference room from each `T_world_cam` of `poses`."""
    items = [
        place("table", shapes.table(), (2.4, 2, 0), yaw_deg=30),
        place("chair", shapes.chair(), (1.3, 2.6, 0), yaw_deg=100),
        place("ball", shapes.build_sphere(0.3, (200, 30, 30)), (2.4, 2, 0.74)),
        place("chest", shapes.build_block((0.6, 1.2, 1.0), (40, 140, 60)), (4.6, 3, 0)),
    ]
    renderer = Renderer(
        Room(items, shell((5, 4, 2.6))),
        Camera((160, 120), (128, 96)),
        RenderQuality(denoise_passes=0),
    )
    return list(renderer.views(poses))


def rotate_view(view):
    """Return `view` as seen by a camera rolled 90 degrees, which rotates the images clockwise."""

    def rotate_intrinsics(K, image):
        return make_intrinsics(K[1, 1], K[0, 0], image.shape[0] - 1 - K[1, 2], K[0, 2])

    x_axis, y_axis, z_axis, origin = view.T_world_cam.T
    return replace(
        view,
        rgb=np.rot90(view.rgb, -1),
        depth_m=np.rot90(view.depth_m, -1),
        K_color=rotate_intrinsics(view.K_color, view.rgb),
        K_depth=rotate_intrinsics(view.K_depth, view.depth_m),
        T_world_cam=np.column_stack([-y_axis, x_axis, z_axis, origin]),
    )


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, pixels)
    else:
        Image.fromarray(pixels).save(path, quality=95)


def get_depth_mm(view):
    return np.rint(view.depth_m * 1000).astype(np.uint16)


def get_quaternion(T, scalar_first=False):
    return Rotation.from_matrix(T[:3, :3]).as_quat(scalar_first=scalar_first).tolist()


@dataclass(frozen=True)
class CaptureWriter:
    """Writes the reference views as a frame directory. Each field varies one storage convention."""

    depth_scale: float = 1000
    invalid_depth: float = 0
    invert_poses: bool = False
    camera_axes: str = "opencv"
    rotation_format: str = "matrix"
    T_world_room: np.ndarray = field(default_factory=lambda: np.eye(4))
    rot90_count: int = 0
    intrinsics_format: str = "3x3"
    separator: str = " "
    newline: str = "\n"
    preamble: str = ""
    zero_padding: int = 0
    color_extension: str = "jpg"

    def write_capture(self, directory):
        pose_rows = []
        for index, view in enumerate(render_reference_views()):
            for _ in range(self.rot90_count):
                view = rotate_view(view)
            stem = f"{index * 2:0{self.zero_padding}d}"
            save_image(directory / f"rgb/{stem}.{self.color_extension}", view.rgb)
            depth = view.depth_m * self.depth_scale
            depth[:3, :3] = self.invalid_depth
            if self.depth_scale == 1 or np.isnan(self.invalid_depth):
                extension = "tiff" if self.zero_padding else "npy"
                save_image(directory / f"depth/{stem}.{extension}", depth)
            else:
                save_image(directory / f"depth/{stem}.png", np.rint(depth).astype(np.uint16))
            pose_rows.append(self._encode_pose(view.T_world_cam))
        K = view.K_color
        matrices = {"3x3": K, "transposed": K.T, "4x4": make_transform(K, np.zeros(3))}
        self._write_table(directory / "poses.txt", pose_rows)
        self._write_table(directory / "intrinsic.txt", matrices[self.intrinsics_format])
        for system_file in (".DS_Store", "rgb/Thumbs.db", "rgb/._0.jpg", "depth/desktop.ini"):
            (directory / system_file).write_bytes(b"\0\5")
        return directory

    def _encode_pose(self, T_room_cam):
        axis_transforms = {"opencv": np.eye(4), "opengl": T_OPENCV_OPENGL, "ros": T_OPENCV_ROS}
        T = self.T_world_room @ T_room_cam @ axis_transforms[self.camera_axes]
        T = np.linalg.inv(T) if self.invert_poses else T
        if self.rotation_format == "matrix":
            return T.ravel()
        return [*T[:3, 3], *get_quaternion(T, scalar_first=self.rotation_format == "wxyz")]

    def _write_table(self, path, rows):
        lines = [self.separator.join(f"{value:.10f}" for value in row) for row in rows]
        path.write_bytes((self.preamble + self.newline.join([*lines, ""])).encode())


def assert_matches_reference(scan, T_world_room=None):
    """Assert that `scan` decodes to the upright reference views, transformed by `T_world_room`."""
    T_world_room = np.eye(4) if T_world_room is None else T_world_room
    scan.validate()
    for frame, reference in zip(scan.frames, render_reference_views(), strict=True):
        view, expected = frame.decode(), reference.transform(T_world_room)
        np.testing.assert_allclose(view.T_world_cam, expected.T_world_cam, atol=2e-3, rtol=0)
        np.testing.assert_allclose(view.K_color, expected.K_color, atol=0.01)
        np.testing.assert_allclose(view.K_depth, expected.K_depth, atol=0.01)
        is_valid = view.depth_m > 0
        assert is_valid.mean() > 0.99
        np.testing.assert_allclose(view.depth_m[is_valid], expected.depth_m[is_valid], atol=3e-3)
        assert np.abs(view.rgb.astype(int) - expected.rgb).mean() < 6
    assert scan.get_validation_result().up_world @ T_world_room[:3, 2] > np.cos(np.radians(1))
