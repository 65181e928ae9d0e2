"""Writers of the reference views in each capture format, as its documentation specifies."""

import json
import shutil
import struct
import zlib

import av
import lzfse
import numpy as np
import OpenEXR
from scipy.spatial.transform import Rotation

from egoground.geometry.transforms import make_transform
from support.capture_writers import (
    T_OPENCV_OPENGL,
    T_OPENCV_ROS,
    T_YUP_ZUP,
    get_depth_mm,
    get_quaternion,
    render_reference_views,
    save_image,
)

CONFIDENCE = np.full((96, 128), 2, np.uint8)
CONFIDENCE[0, 0] = 0


def write_rows(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def get_intrinsics(view):
    """Return `[fx, fy, cx, cy]` of the color camera."""
    return view.K_color[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()


def pad_intrinsics(K):
    """Return `K` as a flattened 4x4 matrix."""
    return make_transform(K, np.zeros(3)).ravel()


def zip_directory(directory, name):
    archive = shutil.make_archive(directory.parent / "archive", "zip", directory)
    return shutil.move(archive, directory.parent / name)


def write_sens(directory, views, T_color_depth=None):
    identity = np.eye(4).ravel()
    depth_extrinsic = identity if T_color_depth is None else T_color_depth.ravel()
    K_color, K_depth = pad_intrinsics(views[0].K_color), pad_intrinsics(views[0].K_depth)
    matrices = [*K_color, *identity, *K_depth, *depth_extrinsic]
    data = struct.pack("<IQ3s64f2i4IfQ", 4, 3, b"cam", *matrices, 2, 1, 160, 120, 128, 96, 1000, 7)
    for view in views:
        save_image(directory.parent / "frame.jpg", view.rgb)
        color = (directory.parent / "frame.jpg").read_bytes()
        depth = zlib.compress(get_depth_mm(view).tobytes())
        header = struct.pack("<16f4Q", *view.T_world_cam.ravel(), 0, 0, len(color), len(depth))
        data += header + color + depth
    (directory / "scene.sens").write_bytes(data)


def write_3rscan(directory, views):
    for index, view in enumerate(views):
        save_image(directory / f"frame-{index:06d}.color.jpg", view.rgb)
        (directory / f"frame-{index:06d}.depth.pgm").write_bytes(
            b"P5\n128 96\n9000\n" + get_depth_mm(view).astype(">u2").tobytes()
        )
        write_rows(directory / f"frame-{index:06d}.pose.txt", *view.T_world_cam)
    write_rows(
        directory / "_info.txt",
        ["m_colorWidth = 160"],
        ["m_depthShift = 1000"],
        ["m_calibrationColorIntrinsic =", *pad_intrinsics(view.K_color)],
        ["m_calibrationDepthIntrinsic =", *pad_intrinsics(view.K_depth)],
    )
    return zip_directory(directory, "sequence.zip")


def write_embodiedscan_demo(directory, views):
    rows = [["#", "timestamp"]]
    for index, view in enumerate(views):
        timestamp = f"17000000{index:02d}.25"
        save_image(directory / f"rgb/{timestamp}.jpg", view.rgb)
        save_image(directory / f"depth/{timestamp}.png", get_depth_mm(view))
        T_world_body = view.T_world_cam @ T_OPENCV_ROS
        rows.append([timestamp, *T_world_body[:3, 3], *get_quaternion(T_world_body)])
    write_rows(directory / "poses.txt", *rows)
    write_rows(directory / "intrinsic.txt", *pad_intrinsics(view.K_color).reshape(4, 4))
    write_rows(directory / "axis_align_matrix.txt", *np.eye(4))


def write_tum(directory, views):
    pose_rows = []
    for index, view in enumerate(views):
        save_image(directory / f"rgb/{index}.png", view.rgb)
        save_image(directory / f"depth/{index}.png", np.rint(view.depth_m * 5000).astype(np.uint16))
        position, quaternion = view.T_world_cam[:3, 3], get_quaternion(view.T_world_cam)
        # Only interpolation between these two poses recovers the true position.
        for offset in (-0.1, 0.05):
            pose_rows.append([index + 5.5 + offset, *(position + offset), *quaternion])
    for name, start_s in (("rgb", 5.5), ("depth", 5.51)):
        rows = ([index + start_s, f"{name}/{index}.png"] for index in range(7))
        write_rows(directory / f"{name}.txt", *rows)
    write_rows(directory / "groundtruth.txt", *pose_rows)
    keys = [f"Camera.{name}:" for name in ("fx", "fy", "cx", "cy")]
    write_rows(directory / "camera.yaml", *zip(keys, get_intrinsics(view), strict=True))


def write_arkitscenes(directory, views):
    rows = []
    for index, view in enumerate(views):
        stem = f"4100_{index + 50}.125"
        save_image(directory / f"lowres_wide/{stem}.png", view.rgb)
        save_image(directory / f"lowres_depth/{stem}.png", get_depth_mm(view))
        save_image(directory / f"confidence/{stem}.png", CONFIDENCE)
        pincam_path = directory / f"lowres_wide_intrinsics/4100_{index + 50}.126.pincam"
        write_rows(pincam_path, [160, 120, *get_intrinsics(view)])
        T_cam_world = np.linalg.inv(view.T_world_cam)
        rotation_vector = Rotation.from_matrix(T_cam_world[:3, :3]).as_rotvec()
        rows.append([index + 50.1254, *rotation_vector, *T_cam_world[:3, 3]])
    write_rows(directory / "lowres_wide.traj", *rows)


def write_nerfstudio(directory, views):
    frames = []
    for index, view in enumerate(views):
        save_image(directory / f"images/{index}.jpg", view.rgb)
        save_image(directory / f"depths/{index}.png", get_depth_mm(view))
        frames.append(
            {
                "file_path": f"./images/{index}.jpg",
                "depth_file_path": f"depths/{index}.png",
                "transform_matrix": (view.T_world_cam @ T_OPENCV_OPENGL).tolist(),
            }
        )
    camera = dict(zip(("fl_x", "fl_y", "cx", "cy"), get_intrinsics(view), strict=True))
    path = directory / "transforms.json"
    path.write_text(json.dumps(camera | {"w": 160, "h": 120, "frames": frames[::-1]}))
    return path


def write_record3d_metadata(path, views):
    poses = [
        [*get_quaternion(view.T_world_cam @ T_OPENCV_OPENGL), *view.T_world_cam[:3, 3]]
        for view in views
    ]
    K = views[0].K_color.T.ravel().tolist()
    path.write_text(json.dumps({"K": K, "w": 160, "h": 120, "poses": poses}))


def write_r3d(directory, views):
    for index, view in enumerate(views):
        save_image(directory / f"rgbd/{index}.jpg", view.rgb)
        (directory / f"rgbd/{index}.depth").write_bytes(lzfse.compress(view.depth_m.tobytes()))
        (directory / f"rgbd/{index}.conf").write_bytes(lzfse.compress(CONFIDENCE.tobytes()))
    write_record3d_metadata(directory / "metadata", views)
    return zip_directory(directory, "room.R3D")


def write_record3d_export(directory, views):
    (directory / "depth").mkdir()
    for index, view in enumerate(views):
        save_image(directory / f"rgb/{index}.jpg", view.rgb)
        OpenEXR.File({}, {"R": view.depth_m.copy()}).write(str(directory / f"depth/{index}.exr"))
    write_record3d_metadata(directory / "metadata.json", views)


def write_stray_scanner(directory, views):
    rows = [["timestamp, frame, x, y, z, qx, qy, qz, qw, fx, fy, cx, cy"]]
    with av.open(directory / "rgb.mp4", "w") as container:
        stream = container.add_stream("libx264", 60, {"crf": "8", "g": "3"}, width=160, height=120)
        for index, view in enumerate(views):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view.rgb, "rgb24")))
            save_image(directory / f"depth/{index:06d}.png", get_depth_mm(view))
            save_image(directory / f"confidence/{index:06d}.png", CONFIDENCE)
            pose = [*view.T_world_cam[:3, 3], *get_quaternion(view.T_world_cam)]
            values = [index / 60, index, *pose, *get_intrinsics(view), ""]
            rows.append([f"{value}," for value in values])
        container.mux(stream.encode())
    write_rows(directory / "odometry.csv", *rows)


def write_polycam(directory, views):
    for index, view in enumerate(views):
        save_image(directory / f"keyframes/corrected_images/{index}000.jpg", view.rgb)
        save_image(directory / f"keyframes/depth/{index}000.png", get_depth_mm(view))
        save_image(directory / f"keyframes/confidence/{index}000.png", CONFIDENCE * 127)
        intrinsics = dict(zip(("fx", "fy", "cx", "cy"), get_intrinsics(view), strict=True))
        record = intrinsics | {"width": 160, "height": 120}
        poses = {"corrected_cameras": view.T_world_cam @ T_OPENCV_OPENGL, "cameras": np.eye(4)}
        for name, T in poses.items():
            record |= {f"t_{i}{j}": T[i, j] for i in range(3) for j in range(4)}
            write_rows(directory / f"keyframes/{name}/{index}000.json", [json.dumps(record)])
    return zip_directory(directory, "export.zip")


def write_scanner_app(directory, views):
    for index, view in enumerate(views):
        save_image(directory / f"frame_{index:05d}.jpg", view.rgb)
        save_image(directory / f"depth_{index:05d}.png", get_depth_mm(view))
        save_image(directory / f"conf_{index:05d}.png", CONFIDENCE)
        record = {
            "cameraPoseARFrame": (view.T_world_cam @ T_OPENCV_OPENGL).ravel().tolist(),
            "intrinsics": view.K_color.ravel().tolist(),
        }
        write_rows(directory / f"frame_{index:05d}.json", [json.dumps(record)])


def create_capture(writer, parent_directory):
    """Write the reference views in a Y-up world with `writer`, and return the path to open."""
    directory = parent_directory / "room"
    directory.mkdir()
    views = [view.transform(T_YUP_ZUP) for view in render_reference_views()]
    return writer(directory, views) or directory
