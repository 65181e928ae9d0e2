"""One rendered room in the layout of each official source, independent of egoground's writer."""

import io
import json
import pickle
import struct
import zipfile
import zlib
from functools import cache

import numpy as np
from PIL import Image
from scipy.linalg import block_diag

from egoground.synth.camera import Camera
from support.tiny_dataset import CAMERA, IDS, LABELS, render_tiny_scan

CATEGORY_IDS = {"table": 40, "bin": 3, "cabinet": 7, "chair": 12, "floor": 21, "wall": 55}
SCAN_NAMES = (
    "scannet/scene0000_00",
    "3rscan/0a4b",
    "matterport3d/house/region0",
    "arkitscenes/Training/41",
)


@cache
def render_room(same_size=False):
    return render_tiny_scan(0, 3, Camera((80, 60), (80, 60), 80) if same_size else CAMERA)


def encode_image(array, image_format):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, image_format)
    return buffer.getvalue()


def quantize_depth(view, units_per_m=1000):
    return np.rint(view.depth_m * units_per_m).astype(np.uint16)


def encode_pgm(depth):
    return b"P5\n%d %d\n65535\n" % depth.shape[::-1] + depth.astype(">u2").tobytes()


def make_frame_files(scan_name, frame_index, view):
    """Return the (path, content) of the color file and of the depth file."""
    jpeg, depth = encode_image(view.rgb, "JPEG"), quantize_depth(view)
    match scan_name.partition("/")[0]:
        case "scannet":
            stem = f"scannet/posed_images/scene0000_00/{10 * frame_index:05}"
            return (f"{stem}.jpg", jpeg), (f"{stem}.png", encode_image(depth, "PNG"))
        case "3rscan":
            stem = f"{scan_name}/sequence/frame-{frame_index:06}"
            return (f"{stem}.color.jpg", jpeg), (f"{stem}.depth.pgm", encode_pgm(depth))
        case "matterport3d":
            stem = "matterport3d/house/matterport"
            png = encode_image(quantize_depth(view, 4000), "PNG")
            color_path = f"{stem}_color_images/p_i0_{frame_index}.jpg"
            return (color_path, jpeg), (f"{stem}_depth_images/p_d0_{frame_index}.png", png)
    paths = [
        f"{scan_name}/41_frames/lowres_{stream}/41_{frame_index}.5.png"
        for stream in ("wide", "depth")
    ]
    return zip(paths, (encode_image(view.rgb, "PNG"), encode_image(depth, "PNG")), strict=True)


def write_source(root, scan_name):
    has_shared_intrinsics = scan_name in SCAN_NAMES[:2]
    views, boxes, T_room_world = render_room(not has_shared_intrinsics)
    images = []
    for frame_index, view in enumerate(views):
        paths = []
        for path, content in make_frame_files(scan_name, frame_index, view):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
            paths.append(path)
        image = {"img_path": paths[0], "depth_path": paths[1], "visible_instance_ids": np.arange(2)}
        image["cam2global"] = np.asfortranarray(view.T_world_cam, np.float32)
        images.append(
            image | ({} if has_shared_intrinsics else {"cam2img": block_diag(view.K_color, 1)})
        )
    instances = [
        {
            "bbox_3d": box_params,
            "bbox_label_3d": np.int64(CATEGORY_IDS[label]),
            "bbox_id": object_id,
        }
        for box_params, label, object_id in zip(
            boxes.transform(T_room_world).to_9dof().tolist(), LABELS, IDS, strict=True
        )
    ]
    entry = {"sample_idx": scan_name, "images": images, "instances": instances}
    if has_shared_intrinsics:
        depth_key = "depth_cam2img" if scan_name == SCAN_NAMES[0] else "cam2depth"
        entry |= {"cam2img": block_diag(view.K_color, 1), depth_key: block_diag(view.K_depth, 1)}
    return entry | {"axis_align_matrix": T_room_world}


def write_annotations(directory, entries, sentences=None, protocol=2, categories=CATEGORY_IDS):
    if sentences is None:
        sentences = [make_sentence_record(entry["sample_idx"]) for entry in entries]
    infos = {"metainfo": {"categories": categories, "DATASET": "x"}, "data_list": entries}
    directory.mkdir(exist_ok=True)
    (directory / "embodiedscan_infos_val.pkl").write_bytes(pickle.dumps(infos, protocol))
    (directory / "embodiedscan_val_vg.json").write_text(json.dumps(sentences))
    return directory


def make_sentence_record(
    scan=SCAN_NAMES[0], text="find the table", target_id=IDS[0], **extra_fields
):
    return {
        "scan_id": scan,
        "text": text,
        "target_id": target_id,
        "distractor_ids": [],
        **extra_fields,
    }


def write_sens(root, frame_count=21):
    """Write a .sens in which every tenth frame is in the info file, and the rest have no pose."""
    views = render_room()[0]
    calibration = [
        block_diag(views[0].K_color, 1),
        np.eye(4),
        block_diag(views[0].K_depth, 1),
        np.eye(4),
    ]
    chunks = [struct.pack("<IQ", 4, 2), b"me", np.array(calibration, "<f4").tobytes()]
    chunks.append(struct.pack("<2i4IfQ", 2, 1, 96, 72, 80, 60, 1000, 21))
    for frame_index in range(frame_count):
        view = views[frame_index // 10]
        pose = np.full((4, 4), -np.inf) if frame_index % 10 else view.T_world_cam
        color, depth = encode_image(view.rgb, "JPEG"), zlib.compress(quantize_depth(view).tobytes())
        sizes = struct.pack("<4Q", 0, 0, len(color), len(depth))
        chunks += [pose.astype("<f4").tobytes(), sizes, color, depth]
    path = root / "scannet/scans/scene0000_00/scene0000_00.sens"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(chunks))


def write_sequence_zip(root, frame_count=3):
    archive_path = root / SCAN_NAMES[1] / "sequence.zip"
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for frame_index, view in enumerate(render_room()[0][:frame_count]):
            for path, content in make_frame_files(SCAN_NAMES[1], frame_index, view):
                archive.writestr(path.rpartition("/")[2], content)
