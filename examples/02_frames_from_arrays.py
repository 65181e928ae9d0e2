"""Encode frames that are in memory, as on a robot, and add a second batch later."""

from pathlib import Path

import egoground

# The demo room stands in for a camera and a pose estimator.
demo_scan = egoground.open_scan(Path(egoground.__file__).with_name("demo_room"))
assert isinstance(demo_scan, egoground.Scan)
frames = demo_scan.frames


def capture_batch(start: int, stop: int) -> egoground.Scan:
    views = [frame.decode() for frame in frames[start:stop]]
    return egoground.scan_from_arrays(
        [view.rgb for view in views],  # (h, w, 3) uint8
        [view.depth_m for view in views],  # float meters, or uint16 millimeters
        [view.T_world_cam for view in views],  # camera to world, OpenCV axes
        views[0].K_color,
        depth_intrinsics=views[0].K_depth,
    )


grounder = egoground.load()
scene = grounder.encode(capture_batch(0, 10))
scene = grounder.extend(scene, capture_batch(10, 20))  # poses in the same world frame
print(scene)
print(grounder.locate(scene, "the sofa"))
