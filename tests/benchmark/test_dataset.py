import multiprocessing
import os
import pickle
import shutil

import numpy as np
import pytest

from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.safe_pickle import read_pickle
from egoground.benchmark.shared_memory import SharedMemoryList
from egoground.benchmark.spans import find_target_spans
from egoground.benchmark.view_sampling import sample_official_indices, sample_random_indices
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.io.frame_sampling import decode_views, rotate_scan_upright, sample_uniform_indices
from egoground.io.validation.upright import rotate_frame
from egoground.rgbd.scan import Scan
from support import official_dataset as official
from support.official_dataset import (
    SCAN_NAMES,
    make_sentence_record,
    write_annotations,
    write_source,
)
from support.tiny_dataset import IDS, LABELS, render_tiny_scan


@pytest.fixture
def entries(tmp_path):
    entries = [write_source(tmp_path, name) for name in SCAN_NAMES]
    write_annotations(tmp_path, entries)
    return entries


def load_views(root, scan_index):
    scan = open_dataset(root, "val").with_images().scan(scan_index)
    return decode_views(scan, range(len(scan)))


@pytest.mark.parametrize("scan_index", range(4), ids=SCAN_NAMES)
def test_dataset_points_lie_on_boxes_for_each_source(tmp_path, entries, scan_index):
    expected_views, _, T_room_world = official.render_room(scan_index >= 2)
    views = load_views(tmp_path, scan_index)
    for view, expected_view in zip(views, expected_views, strict=True):
        assert np.allclose(
            view.compute_points_world(),
            expected_view.transform(T_room_world).compute_points_world(),
            atol=2e-3,
        )
        assert np.allclose(view.K_color, expected_view.K_color)
        assert np.abs(view.rgb - expected_view.rgb.astype(int)).mean() < 8
    points = np.vstack([view.compute_points_world() for view in views])
    boxes = Boxes.from_nine(open_dataset(tmp_path, "val").scans[scan_index].boxes)
    is_inside = boxes.compute_point_distances(points[points[:, 2] > 0.1]) < 0.01
    assert (is_inside.sum(axis=1)[:6] > 20).all()


def test_write_scan_round_trips_through_open_dataset(tiny_root):
    dataset = open_dataset(tiny_root, "val")
    views, boxes, T_room_world = render_tiny_scan(1)
    info = dataset.scans[1]
    assert np.allclose(info.boxes, boxes.transform(T_room_world).to_9dof())
    assert tuple(dataset.categories.names[label] for label in info.labels) == LABELS
    [view] = decode_views(dataset.scan(1), [2])
    assert np.allclose(
        view.compute_points_world(),
        views[2].transform(T_room_world).compute_points_world(),
        atol=2e-3,
    )
    assert dataset.has_spans.all() and not open_dataset(tiny_root, "test").has_labels


def test_dataset_reads_unextracted_frames_from_archives(tmp_path, entries):
    extracted_views = [load_views(tmp_path, scan_index) for scan_index in (0, 1)]
    official.write_sens(tmp_path)
    official.write_sequence_zip(tmp_path)
    shutil.rmtree(tmp_path / "scannet/posed_images")
    (tmp_path / entries[1]["images"][1]["depth_path"]).unlink()
    assert not open_dataset(tmp_path, "val").missing()
    for scan_index, views in enumerate(extracted_views):
        for expected_view, view in zip(views, load_views(tmp_path, scan_index), strict=True):
            np.testing.assert_equal(vars(view), vars(expected_view))

    official.write_sens(tmp_path, frame_count=15)
    official.write_sequence_zip(tmp_path, frame_count=2)
    dataset = open_dataset(tmp_path, "val")
    assert dataset.missing() == {1: "3rscan/0a4b/sequence.zip/frame-000002.color.jpg"}
    with pytest.raises(InputError, match=r"\.sens is truncated"):
        dataset.scan(0)


def test_with_images_logs_and_skips_incomplete_scans(tmp_path, entries, caplog):
    shutil.rmtree(tmp_path / "scannet")
    (tmp_path / entries[2]["images"][2]["depth_path"]).unlink()
    dataset = open_dataset(tmp_path, "val").with_images()
    assert dataset.scan_rows == (1, 3)
    assert "scannet: 1 of 1 scans" in caplog.text and "p_d0_2.png" in caplog.text
    assert dataset.sentences[dataset.sentences_of(3)[0]].file_index == 3
    with pytest.raises(InputError, match="No scan"):
        dataset.select_scans([0, 2]).with_images()


def test_corrupt_frame_error_names_file_and_scan(tmp_path, entries):
    path = tmp_path / entries[0]["images"][1]["img_path"]
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(InputError, match=r"00010\.jpg of scannet/scene0000_00"):
        load_views(tmp_path, 0)


def test_open_dataset_resolves_ids_and_counts_unresolved_sentences(tmp_path, entries, caplog):
    entries[0]["instances"][5]["bbox_id"] = IDS[4]
    text = "the table and a cabinet"
    sentences = [
        make_sentence_record(target_id=5),  # a valid index, but not an id
        make_sentence_record(text="the chair", target_id=0, anchors=[[1]], tokens_positive=[0, 1]),
        make_sentence_record(target_id=IDS[4]),  # a duplicate id
        make_sentence_record(text=text, target_id=[3, 4], tokens_positive=[[16, 23], [4, 9]]),
        make_sentence_record(target_id=[3, 77]),
        make_sentence_record(
            text=text, target_id=[4], target=["desk"], tokens_positive={"4": [[4, 9]]}
        ),
        make_sentence_record(text="the adjustable one", target_id=str(IDS[0])),
    ]
    dataset = open_dataset(write_annotations(tmp_path, entries, sentences), "val")
    assert [
        (sentence.file_index, sentence.target_rows, sentence.spans)
        for sentence in dataset.sentences
    ] == [
        (1, (3,), (((4, 9),),)),
        (3, (1, 0), (((16, 23),), ((4, 9),))),
        (5, (0,), (((4, 9),),)),
        (6, (0,), ((),)),
    ]
    assert dataset.has_spans.tolist() == [True, True, True, False]
    assert (dataset.unresolved_count, dataset.scan_rows) == (3, (0,))
    assert "Skipped 3 of the 7" in caplog.text


def test_categories_are_sorted_by_id_and_detection_excludes_structure(tmp_path, entries):
    dataset = open_dataset(tmp_path, "val", None)
    assert dataset.categories.detection_names == ("bin", "cabinet", "chair", "table")
    labels = dataset.categories.get_detection_labels(dataset.scans[0].labels)
    assert labels.tolist() == [3, 1, 2, 2, 0, 0, -1]

    names = [f"class {index}" for index in range(60)]
    dataset = open_dataset(write_annotations(tmp_path, entries, categories=names), "val")
    assert dataset.categories.names[dataset.scans[0].labels[0]] == "class 40"


def test_open_dataset_drops_frames_with_non_finite_poses(tmp_path, entries):
    entries[2]["images"][0]["cam2global"] = np.full((4, 4), -np.inf)
    info = open_dataset(write_annotations(tmp_path, entries), "val").scans[2]
    assert len(info.T_room_cams) == len(info.K_color) == 2
    assert info.color_paths[0].endswith("_1.jpg")


@pytest.mark.parametrize(
    ("name", "sentence_set"),
    [
        ("embodiedscan_val_full_vg.json", "full"),
        ("embodiedscan_infos_val_mini_vg.json", "mini"),
        ("embodiedscan_val_vg_all.json", "complex"),
    ],
)
def test_open_dataset_finds_v2_directory_and_alternative_filenames(tmp_path, name, sentence_set):
    directory = write_annotations(
        tmp_path / "embodiedscan-v2", [write_source(tmp_path, SCAN_NAMES[3])]
    )
    default_path = directory / "embodiedscan_val_vg.json"
    (directory / name).write_text(default_path.read_text(), encoding="utf-8-sig")
    default_path.unlink()
    assert (
        open_dataset(tmp_path, "val", sentence_set).with_images().sentences_path == directory / name
    )


@pytest.mark.parametrize(
    ("corrupt_annotations", "message"),
    [
        (
            lambda entries, records: entries[1].pop("sample_idx"),
            "Scan 1 of .*'sample_idx' is missing",
        ),
        (
            lambda entries, records: entries[0]["instances"][0].update(bbox_3d=[0] * 7),
            r"shape \(7,\)",
        ),
        (
            lambda entries, records: entries[0]["instances"][0].update(bbox_label_3d=2),
            "category id 2",
        ),
        (
            lambda entries, records: entries[0]["images"][0].update(img_path="a/../../b.jpg"),
            "inside the data root",
        ),
        (
            lambda entries, records: entries[0].update(cam2img=np.eye(4).astype(object)),
            "Scan 0 .* not numeric",
        ),
        (lambda entries, records: entries.append(entries[0]), "scene0000_00 twice"),
        (
            lambda entries, records: records.append(make_sentence_record("scannet/other")),
            "Sentence 1 .* does not list",
        ),
        (
            lambda entries, records: records.append(make_sentence_record(text=3)),
            "Sentence 1 .*text",
        ),
        (
            lambda entries, records: records.append(make_sentence_record(target_id=True)),
            "Sentence 1 .*target_id",
        ),
        (lambda entries, records: records.append("a chair"), "Sentence 1 .*dictionary"),
        (lambda entries, records: records.clear(), "no sentence"),
    ],
)
def test_open_dataset_reports_index_of_invalid_annotation(
    tmp_path, entries, corrupt_annotations, message
):
    sentences = [make_sentence_record()]
    corrupt_annotations(entries, sentences)
    with pytest.raises(InputError, match=message):
        open_dataset(write_annotations(tmp_path, entries, sentences), "val")


@pytest.mark.parametrize("name", ["embodiedscan_infos_val.pkl", "embodiedscan_val_vg.json"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_open_dataset_rejects_truncated_file(tmp_path, entries, name, fraction):
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(InputError, match=name):
        open_dataset(tmp_path, "val")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_read_pickle_round_trips_numpy_arrays(tmp_path, protocol):
    matrix = np.random.default_rng(0).normal(size=(3, 4))
    arrays = [matrix, matrix.T, matrix.astype(">f4"), matrix > 0, np.empty(0, int), np.int16(-7)]
    content = pickle.dumps(arrays, protocol)
    if protocol < 4:  # the official files were written by NumPy 1
        content = content.replace(b"numpy._core", b"numpy.core")
    (tmp_path / "a.pkl").write_bytes(content)
    for loaded_array, array in zip(read_pickle(tmp_path / "a.pkl"), arrays, strict=True):
        assert np.array_equal(np.asarray(loaded_array), array)


def test_read_pickle_rejects_a_memo_index_beyond_the_file_size(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x02}r\xff\xff\x00\x00.")
    with pytest.raises(InputError, match="LONG_BINPUT 65535 exceeds"):
        read_pickle(tmp_path / "a.pkl")


def test_read_pickle_does_not_execute_globals(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "embodiedscan_infos_val.pkl").write_bytes(
        pickle.dumps({"metainfo": MkdirPayload()})
    )
    with pytest.raises(InputError, match="mkdir, which is not plain data"):
        open_dataset(tmp_path, "val", None)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("bracketed_text", "name", "anchors", "annotated_spans"),
    [
        ("the adjustable tablet by the [table]", "table", [], []),
        ("the adjustable [table]", "table", [], [(9, 14)]),
        ("facing the door frame, pick the [door]", "door", ["door frame"], [(11, 15)]),
        ("the [office chair] near the chair", "office chair", ["chair"], []),
        ("beside the chair, the other [chair]", "chair", ["chair"], [(28, 33)]),
        ("the [seat] beside the chair", "chair", ["chair"], [(4, 8)]),
        ("the [sofa] by the door", "couch", ["door"], [(4, 8)]),
        ("the [lamp] by the door", "lamp", ["door"], [(16, 20)]),
        ("[Shelves], all of them", "shelf", [], [(-1, 4)]),
        ("the tall [cabinet]", "kitchen cabinet", [], []),
        ("the [c++ book]", "c++ book", [], []),
        ("the tablet", "table", [], [(4, 9)]),
    ],
)
def test_find_target_spans_returns_whole_words_outside_anchors(
    bracketed_text, name, anchors, annotated_spans
):
    expected = (
        ((bracketed_text.index("["), bracketed_text.index("]") - 1),)
        if "[" in bracketed_text
        else ()
    )
    text = bracketed_text.replace("[", "").replace("]", "")
    assert find_target_spans(text, name, anchors, annotated_spans) == expected


def test_view_sampling_follows_official_protocol():
    rng = np.random.default_rng(0)
    assert sample_official_indices(98, rng).tolist() == list(range(50))
    assert sample_official_indices(99, rng).tolist() == list(range(0, 99, 2))
    resampled_indices = sample_official_indices(49, rng)
    assert len(resampled_indices) == 50 and resampled_indices.max() < 49
    assert sample_uniform_indices(98, 50)[-1] == 97
    assert sample_uniform_indices(3, 50).tolist() == [0, 1, 2]
    assert len(set(sample_random_indices(20, 20, rng))) == 20
    assert len(sample_random_indices(3, 20, rng)) == 20


def test_rotate_scan_upright_undoes_image_rotation(tiny_root):
    scan = open_dataset(tiny_root, "val").scan(0)
    sideways_scan = Scan(
        "3rscan", [rotate_frame(frame, 1, (96, 72), (80, 60)) for frame in scan.frames]
    )
    [view], [expected_view] = (
        decode_views(rotate_scan_upright(sideways_scan), [1]),
        decode_views(scan, [1]),
    )
    assert np.array_equal(view.rgb, expected_view.rgb)
    assert np.allclose(view.compute_points_world(), expected_view.compute_points_world())


@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
def test_shared_memory_list_is_not_copied_into_workers(start_method):
    """A write to the buffer in a worker is visible in the parent."""
    records = SharedMemoryList(["first", "second"])
    code = "records.buffer[bytes(records.buffer).index(b'second')] = ord('S')"
    worker = multiprocessing.get_context(start_method).Process(
        target=exec, args=(code, {"records": records})
    )
    worker.start()
    worker.join()
    assert list(records) == ["first", "Second"]
