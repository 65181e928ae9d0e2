"""Coverage-guided fuzzing of the parsers. It needs `pip install atheris`; pytest does not run it.

    python tests/fuzz/fuzz_parsers.py text -max_total_time=600
    python tests/fuzz/fuzz_parsers.py binary -max_total_time=600

The first byte of an input selects the parser, and the rest is the file. A parser may raise only
`InputError`, or `OSError` for a corrupt image, whose frame the caller skips. Other arguments go to
libFuzzer; pass a `crash-*` file to reproduce it.
"""

import io
import json
import pickle
import struct
import sys
import tempfile
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["egoground"]):
    from egoground.benchmark import json_stream
    from egoground.benchmark.safe_pickle import read_pickle
    from egoground.errors import InputError
    from egoground.io.formats.object_json import read_object_list
    from egoground.io.formats.sens import read_sens
    from egoground.io.parsing.association import match_poses
    from egoground.io.parsing.calibration_files import read_calibrations, read_distortion
    from egoground.io.parsing.file_store import FileEntry
    from egoground.io.parsing.images import decode_depth
    from egoground.io.parsing.poses import read_poses


def parse_poses(entry):
    pose_list = read_poses(entry)
    is_lost = np.isnan(pose_list.poses).all(axis=(1, 2))
    np.testing.assert_allclose(np.linalg.det(pose_list.poses[~is_lost, :3, :3]), 1)
    for frame_keys in ([1.0, 2.0], [1.5, 1.55]):
        with suppress(InputError):
            assert len(match_poses(pose_list, frame_keys)) == 2


def parse_calibration(entry):
    with suppress(InputError):
        read_distortion(entry, "color")
    for calibration in filter(None, read_calibrations(entry, ["color", "depth"])):
        assert np.isfinite(calibration.resize_to_image((640, 480))).all()


def parse_object_list(entry):
    assert np.isfinite(read_object_list(Path(str(entry))).boxes.to_9dof()).all()


def parse_sens(entry):
    for frame in read_sens(Path(str(entry))).raw_frames[:2]:
        with suppress(OSError):
            frame.read_depth()
        with suppress(OSError):
            frame.color.load_pixels()


def parse_depth(entry):
    with suppress(OSError):
        assert decode_depth(entry.read_bytes(), entry).ndim == 2


def parse_array_poses(entry):
    with suppress(OSError):
        parse_poses(entry)


def parse_pickle(entry):
    read_pickle(Path(str(entry)))


def parse_json_stream(entry):
    items = list(json_stream.iterate_json_list(Path(str(entry))))
    assert len(items) == len(json.loads(entry.read_bytes().decode("utf-8-sig"), parse_int=str))


def create_text_cases():
    """Return (parser, file name, seed inputs) for each text format."""
    pose_tables = [
        "# timestamp tx ty tz qx qy qz qw id\n1.5 1 2 3 0 0 0 1 1\n1.6 1 2 4 0 0.6 0 0.8 2\n",
        "Run 3\nframe;x [mm];y;z;roll_deg;pitch_deg;yaw_deg\n1;1 250,5;2;3;0;10;90\n2;;2;3;0;0;0",
        "# intrinsic ZYX, degrees\nt,x,y,z,rx,ry,rz\ns,m,m,m,-,-,-\n1.5,1,2,3,4,5,6\n",
        "header.stamp.sec,header.stamp.nanosec,child_frame_id,p.x,p.y,p.z,q.w,q.x,q.y,q.z\n"
        '1,5,"base",1,2,3,1,0,0,0\n',
        "file\tx\ty\tz\trvec_x\trvec_y\trvec_z\nrgb/1.png\t1\t2\t3\t0\t0\t1\n",
        "[[1, 0, 0, 1],\n [0, 1, 0, 2],\n [0, 0, 1, 3],\n [0, 0, 0, 1]]",
        "1.jpg 1 0 0 1 0 1 0 2 0 0 1 3\n2.jpg 1 0 0 1 0 1 0 2 0 0 1 nan\n",
    ]
    calibration_texts = [
        "[color]\nfx=600,5 fy=610 cx=320 cy=240\nk1: 0.1\nmodel = fisheye\nwidth 640\nheight 480",
        "camera,fx,fy,cx,cy,k1\ncolor,600,610,320,240,0.1\ndepth,500,510,320,240,0\n",
        "K:\n600 0 320\n0 610 240\n0 0 1\nD: [0.1, 0, 0, 0]\ndepth_scale = 0.001",
        "640 480 600 610 320 240",
    ]
    calibration_yaml = (
        "%YAML:1.0\nimage_width: &w 640\nimage_height: *w\ncamera_matrix: !!opencv-matrix\n"
        "  data: [600, 0, 320, 0, 610, 240, 0, 0, 1]\ndistortion_model: plumb_bob\nd:\n- 0.1\n- 0\n"
        "local_transform: {data: [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0]}\n---\n"
    )
    calibration = {"fx": 600, "ppx": 320, "ppy": 240, "model": 2, "coeffs": [0.1, 0, 0, 0, 0]}
    box = {"id": 1, "label": "a", "center": [0, 0, 1], "size": [1, 2, 3]}
    object_lists = [
        [box | {"rotation": np.eye(3).tolist(), "euler_zxy": [0, 0, 0], "colour": "#f00"}],
        {"up": "y", "units": "cm", "objects": [box | {"yaw_deg": 9, "extra": {"a": 1}}]},
        [box | {"orientation": {"x": 0, "y": 0, "z": 0, "w": 1}, "color": [9, 0.5, 0]}],
    ]
    cases = [
        (parse_poses, "poses.csv", pose_tables),
        (parse_poses, "poses.log", ["0 0 1\n1 0 0 1\n0 1 0 2\n0 0 1 3\n0 0 0 1\n"]),
        (parse_calibration, "camera.txt", calibration_texts),
        (parse_calibration, "camera.yaml", [calibration_yaml]),
        (parse_calibration, "camera.json", [json.dumps({"color": calibration})]),
        (parse_object_list, "objects.json", map(json.dumps, object_lists)),
    ]
    return [(parser, name, [text.encode() for text in texts]) for parser, name, texts in cases]


def create_binary_cases():
    """Return (parser, file name, seed inputs) for each binary or streamed format."""
    json_stream.CHUNK_BYTES = 16  # Short inputs then span several chunks.
    depth, identity = np.full((2, 2), 1000, "<u2"), np.eye(4).ravel()
    K = np.array([[2, 0, 1, 0], [0, 2, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1]]).ravel()
    streams = [
        struct.pack("<IQ64f2i4IfQ", 4, 0, *K, *identity, *K, *identity, 0, codec, *[2] * 4, 1000, 1)
        + struct.pack("<16f4Q", *identity, 0, 0, 12, len(data))
        + bytes(12)
        + data
        for codec, data in enumerate([depth.tobytes(), zlib.compress(depth.tobytes())])
    ]
    depth_file, pose_file = io.BytesIO(), io.BytesIO()
    np.save(depth_file, depth)
    np.save(pose_file, np.eye(4, dtype="f4")[None])
    depth_images = [depth_file.getvalue(), b"P5 #\n2 2 9999\n" + bytes(8), b"Pf\n1 1\n-1\n0000"]
    record = {"depth": depth, "items": [np.float32(1), {1}, b"a"]}
    return [
        (parse_sens, "scan.sens", streams),
        (parse_depth, "depth.npy", depth_images),
        (parse_array_poses, "poses.npy", [pose_file.getvalue()]),
        (parse_pickle, "infos.pkl", [pickle.dumps(record, protocol) for protocol in (2, 4, 5)]),
        (parse_json_stream, "items.json", [b'[{"a": "}, {"}, {"b": [{}, {}]}, {"c": 1.5}, {}]']),
    ]


def main():
    cases = {"text": create_text_cases, "binary": create_binary_cases}[sys.argv[1]]()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)

        def run_input(data):
            parser, name, _ = cases[data[0] % len(cases) if data else 0]
            (directory / name).write_bytes(data[1:])
            with suppress(InputError):
                parser(FileEntry(directory, name))

        corpus_directory = directory / "corpus"
        corpus_directory.mkdir()
        for case_index, (_, _, seeds) in enumerate(cases):
            for seed_index, seed in enumerate(seeds):
                path = corpus_directory / f"{case_index}-{seed_index}"
                path.write_bytes(bytes([case_index]) + seed)
        is_reproduction = any(Path(argument).is_file() for argument in sys.argv[2:])
        corpus = [] if is_reproduction else [str(corpus_directory)]
        options = ["-timeout=10", "-max_len=4096", "-print_final_stats=1"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[2:], *corpus], run_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
