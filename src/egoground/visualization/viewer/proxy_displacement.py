"""Visualization of the point displacements of ProxyTransformation's proxy module."""

import numpy as np
from jaxtyping import Float

from egoground.grounders.base import PointClusters
from egoground.visualization.viewer.scene_graph import PointLayer

UNCLUSTERED_COLOR = (205, 205, 205)


class ProxyDisplacement:
    """The points of `clusters` before and after displacement, each in a cluster's color."""

    def __init__(self, clusters: PointClusters) -> None:
        self.clusters = clusters
        self.displaced_points_room: Float[np.ndarray, "m 3"] | None = None
        """`Grounder.compute_displaced_points` for the latest sentence."""

        palette_shape = len(clusters.centers_room), 3
        self.center_colors = np.random.default_rng(0).integers(0, 230, palette_shape, np.uint8)
        self.point_colors = np.full(clusters.points_room.shape, UNCLUSTERED_COLOR, np.uint8)
        is_member = clusters.member_indices >= 0
        cluster_indices = np.nonzero(is_member)[0]
        self.point_colors[clusters.member_indices[is_member]] = self.center_colors[cluster_indices]

    def make_layers(self, displaced: bool) -> list[PointLayer]:
        """Return the points and the cluster centers. `displaced` has no effect before a query."""
        points_room, colors = self.clusters.points_room, self.point_colors
        if displaced and self.displaced_points_room is not None:
            points_room, colors = self.displaced_points_room, colors[self.clusters.keep_indices]
        return [
            PointLayer(points_room, colors, 0.03),
            PointLayer(self.clusters.centers_room, self.center_colors, 0.09),
        ]

    def format_summary(self) -> str:
        points_room, keep_indices = self.clusters.points_room, self.clusters.keep_indices
        text = f"{len(self.clusters.centers_room):,} clusters in {len(points_room):,} points."
        if self.displaced_points_room is None:
            return f"{text} Enter a sentence to see their displacement."
        distances_m = np.linalg.norm(self.displaced_points_room - points_room[keep_indices], axis=1)
        return (
            f"{text} {np.count_nonzero(distances_m):,} points moved, by up to "
            f"{100 * distances_m.max(initial=0):.1f} cm; "
            f"{len(points_room) - len(keep_indices):,} were deleted."
        )
