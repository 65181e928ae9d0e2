"""Lazy undistortion and depth registration, which make a frame one ideal pinhole camera."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from PIL import Image

from egoground.errors import InputError
from egoground.geometry.cameras import project_points, unproject_depth
from egoground.geometry.transforms import transform_points
from egoground.io.parsing.distortion import Distortion
from egoground.io.parsing.images import Size
from egoground.io.parsing.poses import convert_pose_matrices
from egoground.io.raw_scan import RawFrame

Transform = Float[np.ndarray, "4 4"]

_MAX_REMAP_SIDE = 32766


def undistort_frame(
    frame: RawFrame, color_distortion: Distortion | None, depth_distortion: Distortion | None
) -> RawFrame:
    """Return `frame` with undistorted images. Their sizes and camera matrices do not change."""
    if color_distortion:
        frame = replace(frame, color=_UndistortedColor(frame, color_distortion))
    if depth_distortion:
        frame = replace(frame, depth=_UndistortedDepth(frame, depth_distortion), confidence=None)
    return frame


def register_depth(
    frame: RawFrame, T_color_depth: Transform | None, depth_scale: float
) -> RawFrame:
    """Move the depth image and the pose of `frame` from the depth camera to the color camera.

    The pose must be camera-to-world in meters, with OpenCV axes.
    """
    if T_color_depth is None:
        return frame
    depth = _RegisteredDepth(frame, T_color_depth, depth_scale)
    pose = frame.pose @ np.linalg.inv(T_color_depth)
    return replace(frame, depth=depth, pose=pose, confidence=None)


def parse_depth_to_color(
    color_extrinsic: ArrayLike, depth_extrinsic: ArrayLike, source: str
) -> Transform | None:
    """Return `T_color_depth` from ScanNet's 4x4 extrinsics, or None if the cameras coincide."""
    matrices = [np.ravel(np.asarray(T, float)) for T in (color_extrinsic, depth_extrinsic)]
    matrices = [T if T.any() else np.eye(4).ravel() for T in matrices]  # Unset ones are all 0.
    if all(len(T) == 16 for T in matrices):
        T_rig_cams = convert_pose_matrices(np.reshape(matrices, (2, 4, 4)))
        if np.isfinite(T_rig_cams).all():
            T_color_depth = np.linalg.solve(*T_rig_cams)
            return None if np.allclose(T_color_depth, np.eye(4), atol=1e-5) else T_color_depth
    raise InputError(
        f"{source}: the color and depth extrinsics must be rigid 4x4 transforms. Correct them, or "
        "use the identity if depth is registered to color."
    )


@dataclass(frozen=True, eq=False)
class _UndistortedColor:
    frame: RawFrame
    distortion: Distortion

    @property
    def size(self) -> Size:
        return self.frame.color.size

    def load_pixels(self) -> Image.Image:
        with self.frame.color.load_pixels() as image:
            rgb = np.asarray(image.convert("RGB"))
        return Image.fromarray(_undistort_image(rgb, self.frame.K_color, self.distortion))

    def compute_digest(self) -> bytes:
        return self.frame.color.compute_digest() + repr(self.distortion).encode()


@dataclass(frozen=True, eq=False)
class _DerivedDepth:
    """An `ImageSource` computed from the depth of `frame`, after its confidence mask."""

    frame: RawFrame

    @property
    def size(self) -> Size:
        return self.frame.depth.size

    def _compute_source_digest(self) -> bytes:
        sources = filter(None, [self.frame.depth, self.frame.confidence])
        return b"".join(source.compute_digest() for source in sources)


@dataclass(frozen=True, eq=False)
class _UndistortedDepth(_DerivedDepth):
    distortion: Distortion

    def load_pixels(self) -> np.ndarray:
        return _undistort_image(self.frame.read_depth(), self.frame.K_depth, self.distortion)

    def compute_digest(self) -> bytes:
        return self._compute_source_digest() + repr(self.distortion).encode()


@dataclass(frozen=True, eq=False)
class _RegisteredDepth(_DerivedDepth):
    T_color_depth: Transform
    depth_scale: float

    def load_pixels(self) -> np.ndarray:
        K, depth_m = self.frame.K_depth, self.frame.read_depth_m(self.depth_scale)
        points = transform_points(self.T_color_depth, unproject_depth(K, depth_m)[depth_m > 0])
        pixels = project_points(K, points).round()
        mask = (points[:, 2] > 0) & ((pixels >= 0) & (pixels < self.size)).all(axis=1)
        x, y = pixels[mask].astype(int).T
        z_buffer = np.full(depth_m.shape, np.inf)
        np.minimum.at(z_buffer, (y, x), points[mask, 2] * self.depth_scale)
        return np.nan_to_num(z_buffer, posinf=0)

    def compute_digest(self) -> bytes:
        parameters = np.append(self.T_color_depth, self.depth_scale)
        return self._compute_source_digest() + parameters.tobytes()


def _undistort_image(image: np.ndarray, K: np.ndarray, distortion: Distortion) -> np.ndarray:
    """Resample (h, w, 3) color bilinearly, or (h, w) depth by nearest neighbor. The border is 0."""
    import cv2

    if max(image.shape) > _MAX_REMAP_SIDE:
        raise OSError(f"an image with a side of over {_MAX_REMAP_SIDE} cannot be undistorted")
    K, module = np.ascontiguousarray(K), cv2.fisheye if distortion.is_fisheye else cv2
    map_x, map_y = module.initUndistortRectifyMap(
        K, np.array(distortion.coefficients), np.eye(3), K, image.shape[1::-1], cv2.CV_32FC1
    )
    interpolation = cv2.INTER_LINEAR if image.ndim == 3 else cv2.INTER_NEAREST
    return cv2.remap(image, map_x, map_y, interpolation)
