"""Parsing of pose tables, and association of poses with frames."""

import numpy as np
import pytest

from egoground import InputError
from egoground.io.parsing.association import get_timed_poses, match_poses
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.poses import PoseList, read_poses

EXPECTED_POSE = [[0, -1, 0, 1.5], [1, 0, 0, -2], [0, 0, 1, 0.25], [0, 0, 0, 1]]


def write_entry(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8")
    return FileEntry(directory, name)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 0.25 0 0 0.7071 0.7071",
        "Run 3\n7;1,5;-2;0,25;0;0;0,7071;0,7071",
        "7,1.5,-2,0.25,0,0,0.7071,0.7071,keyframe",
        "frame_7.jpg 1.5 -2 0.25 0 0 0.7071 0.7071",
        "0 0 0.7071 0.7071 1.5 -2 0.25",
        "qz,qy,qx,qw,x,y,z\n0.7071,0,0,0.7071,1.5,-2,0.25",
        "0 -1 0 1.5 1 0 0 -2 0 0 1 0.25",
        "0 1 0 0\n-1 0 0 0\n0 0 1 0\n1.5 -2 0.25 1",
        "[[0., -1., 0., 1.5],\n [1., 0., 0., -2.],\n [0., 0., 1., 0.25],\n [0., 0., 0., 1.]]",
        "(1.5, -2, 0.25) (0, 0, 0.7071, 0.7071)",
        "\ufeffsep=;\n2024;;;\nx;y;z;qx;qy;qz;qw;\n1,5;\u22122;0,25;0;0;0,7071;0,7071;\n;;;;;;;",
        '"1,5",-2,"0,25",0,0,"0,7071","0,7071"',
        "1.5\t\t-2\t0.25\t0\t0\t0.7071\t0.7071",
        "x [mm];y [mm];z [mm];qx;qy;qz;qw\n1\u00a0500,0;-2.000,0;250;0;0;0,7071;0,7071",
        "x,y,z,qx,qy,qz,qw\ncm,cm,cm,-,-,-,-\n150,-200,25,0,0,0.7071,0.7071",
        "x,y,z,note,score,qx,qy,qz,qw\n1.5,-2,0.25,loop closure,,0,0,0.7071,0.7071",
        "x y z roll_deg pitch_deg yaw_deg\n1.5 -2 0.25 0 0 90",
        "x,y,z,rotvec_x,rotvec_y,rotvec_z\n1.5,-2,0.25,0,0,1.57079632679",
        "r11 r12 r13 tx r21 r22 r23 ty r31 r32 r33 tz\n0 -1 0 1.5 1 0 0 -2 0 0 1 0.25",
        "0 -1 0 1.5 1 0 0 -2 0 0 1 0.25 7",
    ],
)
def test_read_poses_parses_each_text_format(tmp_path, text):
    poses = read_poses(write_entry(tmp_path, "poses.txt", text)).poses
    np.testing.assert_allclose(poses, [EXPECTED_POSE], atol=1e-9)


def name_ros_columns(position, orientation):
    names = [f"{position}.{axis}" for axis in "xyz"] + [f"{orientation}.{axis}" for axis in "xyzw"]
    return ",".join(names)


ROS_HEADER = "%time,field.header.seq,field.header.stamp,field.header.frame_id,"
ROW = "1.5,-2,0.25,0,0,0.7071,0.7071"


@pytest.mark.parametrize(
    ("text", "expected_keys"),
    [
        (
            ROS_HEADER
            + name_ros_columns("field.pose.position", "field.pose.orientation")
            + f"\n9,3,1700000000500000000,map,{ROW}",
            [1.7000000005e18],
        ),
        (
            ROS_HEADER
            + name_ros_columns("field.pose.pose.position", "field.pose.pose.orientation")
            + f",field.pose.covariance0,field.twist.twist.linear.x\n9,3,8,odom,{ROW},0,4",
            [8],
        ),
        (
            "header.stamp.sec,header.stamp.nanosec,child_frame_id,"
            + name_ros_columns("transform.translation", "transform.rotation")
            + f"\n12,500000000,camera_1,{ROW}",
            [12.5],
        ),
        (f"#timestamp,p_RS_R_x [m],p_RS_R_y,p_RS_R_z,q_RS_x [],q_RS_y,q_RS_z,q_RS_w\n8,{ROW}", [8]),
        (f"12,500000000,map,{ROW}", [12.5]),
        (f"#timestamp x y z qx qy qz qw id\n12.5,{ROW},17", [17, 12.5]),
        (f"12.5,{ROW},17", [12.5, 17]),
        (f"12.5,17,{ROW}", [12.5, 17]),
        (f"{ROW},17", [17]),
        (f"{ROW},cam2/17.png", [17]),
    ],
)
def test_read_poses_finds_timestamps_and_frame_numbers(tmp_path, text, expected_keys):
    pose_list = read_poses(write_entry(tmp_path, "poses.csv", text))
    np.testing.assert_allclose(pose_list.poses, [EXPECTED_POSE], atol=1e-9)
    keys = [pose_list.frame_keys, pose_list.alternative_keys]
    assert [column[0] for column in keys if column is not None] == expected_keys


@pytest.mark.parametrize(
    ("text", "expected_rotation"),
    [
        ("x y z roll[deg] pitch[deg] yaw[deg]\n0 0 0 90 0 90", [[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
        (
            "# radians\nx y z yaw pitch roll\n0 0 0 1.5708 0 1.5708",
            [[0, 0, 1], [1, 0, 0], [0, 1, 0]],
        ),
        (
            "# extrinsic xyz, degrees\nx y z rx ry rz\n0 0 0 90 0 90",
            [[0, 0, 1], [1, 0, 0], [0, 1, 0]],
        ),
        (
            "# intrinsic XYZ, degrees\nx y z rx ry rz\n0 0 0 90 0 90",
            [[0, -1, 0], [0, 0, -1], [1, 0, 0]],
        ),
    ],
)
def test_read_poses_takes_euler_convention_from_header(tmp_path, text, expected_rotation):
    pose = read_poses(write_entry(tmp_path, "poses.txt", text)).poses[0]
    np.testing.assert_allclose(pose[:3, :3], expected_rotation, atol=1e-4)


def test_empty_cell_loses_one_pose_without_shifting_columns(tmp_path):
    text = f"1,,-2,0.25,0,0,0.7071,0.7071\n2,{ROW}"
    poses = read_poses(write_entry(tmp_path, "poses.csv", text)).poses
    np.testing.assert_allclose(poses, [np.full((4, 4), np.nan), EXPECTED_POSE], atol=1e-9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3x 0 0 0 1\n1 2 3 0 0 0 1", "line 1: expected a number, got '3x'"),
        ("0,(0.5),2,3,0,0,0,1", "negative number as -0.5"),
        ("7,1.5,about 2,3,0,0,0,1", "got 'about 2'"),
        ("1\nRun\n1", "1 lines of 1 numbers"),
        ("0 0.5- 2 3 0 0 0 1", "negative number as -0.5"),
        ('"1,250",2.5,3,0,0,0,1', "thousands"),
        ("1,2,3,0,0,0,1,\n1,2,5,3,0,0,0,1,\n1,2,3,0,0,0,1,", "line 2: 8 numeric columns"),
        ("x,y,z,qx,qy,qz,qw\n1,5,2,3,0,0,0,1", "7 column names for 8 columns"),
        (f"t,x,y,z,qx,qy,qz,qw\n1,{ROW}\nTotal,{ROW}", "line 3.*Total"),
        ("t,x,y,z,qx,qy,qz\n1,2,3,4,0,0,1", "quaternion's w"),
        ("t x y z roll pitch yaw\n1 2 3 4 0 0 1", "unit of its Euler angles"),
        ("t x y z rx_deg ry_deg rz_deg\n1 2 3 4 0 0 1", "unknown convention"),
        ("# ZXY, degrees\nx y z roll pitch yaw\n2 3 4 0 0 1", "unknown convention"),
        ("1 2 3 4 0.1 0.2 0.3", "no unit quaternion.*Euler angles need a header"),
        (f"child_frame_id,x,y,z,qx,qy,qz,qw\nbase,{ROW}\nlaser,{ROW}", "'base' and 'laser'"),
    ],
)
def test_read_poses_names_cause_of_rejection(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_poses(write_entry(tmp_path, "poses.txt", text))


def test_match_poses_uses_trailing_id_for_numbered_frames(tmp_path):
    text = "".join(f"{key}.5 {key} 0 0 0 0 0 1 {key}\n" for key in (4, 9, 20))
    pose_list = read_poses(write_entry(tmp_path, "poses.txt", text))
    assert match_poses(pose_list, [9, 20])[:, 0, 3].tolist() == [9, 20]
    assert match_poses(pose_list, [4.5, 9.5])[:, 0, 3].tolist() == [4, 9]
    assert get_timed_poses(pose_list, [4.5, 9.5])[0].tolist() == [4.5, 9.5, 20.5]
    assert get_timed_poses(pose_list, [9, 20]) is None


def test_match_poses_rejects_two_poses_for_one_frame(tmp_path):
    text = "1 0 0 0 0 0 0 1\n2 1 0 0 0 0 0 1\n2 5 0 0 0 0 0 1"
    with pytest.raises(InputError, match="different poses for frame 2"):
        match_poses(read_poses(write_entry(tmp_path, "poses.txt", text)), [1, 2])


@pytest.mark.parametrize(
    ("frame_keys", "pose_keys", "expected"),
    [
        ([0, 10, 20], None, [0, 1, 2]),
        ([0, 2], None, [0, 2]),
        ([0, 1, 2], [1, 2, 3], [0, 1, 2]),
        ([1, 2, 4], [1, 3, 4], [0, np.nan, 2]),
        ([5, 6, 7, 8], [5, 7, 8], [0, np.nan, 1, 2]),
        ([1.7e18, 1.7e18 + 5e7, 1.8e18], [1.7e9, 1.7e9 + 0.1, 1.7e9 + 0.2], [0, 0.5, np.nan]),
    ],
)
def test_match_poses_by_order_frame_number_or_timestamp(frame_keys, pose_keys, expected):
    poses = np.tile(np.eye(4), (3, 1, 1))
    poses[:, 0, 3] = range(3)
    pose_list = PoseList("poses", poses, pose_keys and np.array(pose_keys, float))
    np.testing.assert_allclose(match_poses(pose_list, frame_keys)[:, 0, 3], expected, atol=1e-4)
