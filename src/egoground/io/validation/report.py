"""The report of `egoground check`. In addition to validating the scan, it decodes every frame."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from egoground.io.validation.validated_scan import ValidatedScan
from egoground.rgbd.object_list import ObjectList
from egoground.rgbd.scan import Frame, read_frames


def build_report(scan: ValidatedScan | ObjectList) -> dict[str, Any]:
    """Return the JSON-serializable report. Raises `InputError` if validation fails."""
    if isinstance(scan, ObjectList):
        up = [0, 0, 1] if scan.up is None else (scan.up.round(6) + 0.0).tolist()
        return {"layout": "list of objects", "frames": 0, "objects": len(scan.ids), "up": up}
    result = scan.get_validation_result()
    raw_scan = result.estimate.corrected_scan
    conventions, inlier_ratio = result.estimate.conventions, result.estimate.inlier_ratio
    default_conventions = scan.raw_scan.format_defaults.apply_overrides(scan.options)
    frame_count = len(read_frames(result.frames, _decode_images, "Decoding every frame"))
    first_frame = raw_scan.raw_frames[0]
    return {
        "layout": raw_scan.format_name,
        "frames": frame_count,
        "skipped": dict(raw_scan.skip_counts + Counter({"damaged image": len(scan) - frame_count})),
        "color_size": list(first_frame.color.size),
        "depth_size": list(first_frame.depth.size),
        "intrinsics": first_frame.K_color[[0, 1, 0, 1], [0, 1, 2, 2]].round(2).tolist(),
        **asdict(conventions),
        "repaired": conventions.get_differing_fields(default_conventions),
        "median_depth_m": round(result.estimate.median_depth_m, 2),
        "agreement": inlier_ratio and round(inlier_ratio, 3),
        "turned_upright": result.rotated_frame_count,
        "up": (result.up_world.round(6) + 0.0).tolist(),
    }


def format_report(report: dict[str, Any]) -> str:
    """Format `report` as one line per key."""
    lines = {key.replace("_", " "): _format_value(value) for key, value in report.items()}
    if "agreement" in report:
        ratio = report["agreement"]
        lines["agreement"] = "unknown (insufficient overlap)" if ratio is None else f"{ratio:.0%}"
    return "\n".join(f"{label:20}{text}" for label, text in lines.items())


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count} ({cause})" for cause, count in value.items()) or "none"
    if isinstance(value, list | tuple):
        return " ".join(map(_format_value, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str("none" if value is None else value)


def _decode_images(frame: Frame) -> str:
    """Decode both images of `frame` to detect corruption, and return its name."""
    with frame.open_color() as image:
        image.draft("L", (1, 1))  # A JPEG draft is faster but still parses the entire file.
        image.load()
    frame.read_depth_m()
    return frame.name
