"""Point-to-plane registration of a depth sample, under any parametric model of its poses."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from egoground.geometry.cameras import unproject_depth
from egoground.geometry.room_frame import estimate_normals
from egoground.geometry.transforms import normalize_vectors
from egoground.io.validation.depth_consistency import SAMPLE_SIZE

Poses = Float[np.ndarray, "views 4 4"]
PoseModel = Callable[[np.ndarray], Poses]
"""Maps a parameter vector to `T_world_cam` of each view. The matrices need not be rigid."""

_NORMAL_STRIDE = 4
_REPROJECTION_BUDGET = 20_000
_MAX_RESIDUAL = 0.3
_MIN_MATCH_COUNT = 50
_FINITE_DIFFERENCE = 1e-3
OFFSET_UNITS = np.array([1, 1, 1, 30, 30, 30])
"""Meters and degrees per parameter of a rigid offset. Each moves a typical surface equally far."""


@dataclass(frozen=True)
class Alignment:
    """Statistics of the point-to-plane residuals, which are relative to depth."""

    support: float
    """Soft count of residuals below 1%, per sampled point. Without overlap it is 0."""
    error: float
    """Geometric mean of the absolute residuals, with a floor for depth quantization."""
    view_count: int
    """Number of views that overlap another."""

    def has_lower_error(self, other: Self, max_error_ratio: float) -> bool:
        """Return whether the error is significantly lower, with a comparable overlap."""
        return self.error < max_error_ratio * other.error and self.support > 1.2 * other.support


class Registration:
    """Projective data association between the views of `depths_m`."""

    def __init__(
        self,
        depths_m: Float[np.ndarray, "views h w"],
        K: Float[np.ndarray, "views 3 3"],
        pairs: tuple[np.ndarray, np.ndarray],
    ) -> None:
        """`pairs` has the source and the target view index of each pair."""
        self._depths_m, self._K = depths_m, K.astype(np.float32)
        points = [unproject_depth(*view, _NORMAL_STRIDE) for view in zip(K, depths_m, strict=True)]
        self._points = np.array(points, np.float32)
        self._normals = np.stack([estimate_normals(view_points) for view_points in self._points])
        self._sample_points(pairs)

    def replace_pairs(self, pairs: tuple[np.ndarray, np.ndarray]) -> Self:
        registration = copy(self)
        registration._sample_points(pairs)
        return registration

    def _sample_points(self, pairs: tuple[np.ndarray, np.ndarray]) -> None:
        self._source_indices, self._target_indices = pairs
        point_count = int(np.clip(_REPROJECTION_BUDGET / max(len(pairs[0]), 1), 30, 400))
        rng, surfels = np.random.default_rng(0), []
        for points, normals in zip(self._points, self._normals, strict=True):
            has_normal = normals.any(axis=-1)
            has_normal[0, 0] = not has_normal.any()  # The zero normal there never matches.
            view_surfels = np.dstack([points, np.ones_like(points[..., 0]), normals])[has_normal]
            surfels.append(rng.choice(view_surfels, point_count).T)
        source_surfels = np.stack(surfels)[self._source_indices]
        self._source_points, self._source_normals = source_surfels[:, :4], source_surfels[:, 4:]

    def compute_alignment(self, T_world_cams: Poses) -> Alignment:
        mask, residuals, _ = self._associate(self._compute_pair_transforms(T_world_cams))
        if len(residuals) < _MIN_MATCH_COUNT:
            return Alignment(0.0, _MAX_RESIDUAL, 0)
        point_count = mask.shape[1]
        support = np.sum(1 / (1 + (residuals / 0.01) ** 2)) / (len(T_world_cams) * point_count)
        error = np.exp(np.log(np.hypot(residuals, 0.002)).mean())
        match_counts = np.bincount(self._source_indices, mask.sum(axis=1))
        return Alignment(float(support), float(error), int(np.sum(match_counts > point_count / 10)))

    def fit_model(
        self, model: PoseModel, initial_parameters: np.ndarray, iteration_count: int
    ) -> np.ndarray:
        """Refine the parameters by Gauss-Newton steps, with a Cauchy loss of decreasing scale."""
        parameters, identity = initial_parameters, np.eye(len(initial_parameters))
        for loss_scale in np.geomspace(0.08, 0.01, iteration_count):
            T_pairs = self._compute_pair_transforms(model(parameters))
            mask, residuals, normals = self._associate(T_pairs)
            if len(residuals) < _MIN_MATCH_COUNT:
                break
            # Each row holds the gradient with respect to the pair's transform, then the residual.
            gradients = (normals[:, :, None] * self._source_points.mT[mask, None]).reshape(-1, 12)
            rows = np.zeros((*mask.shape, 13), np.float32)
            rows[mask] = np.c_[gradients, residuals] / np.hypot(1, residuals / loss_scale)[:, None]
            moments = (rows.mT @ rows)[:, :12]
            steps = parameters + _FINITE_DIFFERENCE * identity
            T_steps = np.stack([self._compute_pair_transforms(model(step)) for step in steps], -1)
            jacobians = (T_steps - T_pairs[..., None]).reshape(len(T_pairs), 12, -1)
            jacobian = np.vstack(jacobians / _FINITE_DIFFERENCE)
            hessian = jacobian.T @ np.vstack(moments[..., :12] @ jacobians / _FINITE_DIFFERENCE)
            # A weak prior keeps unobservable parameters at their initial values.
            prior_weight = 1e-4 * np.trace(hessian) / len(parameters) + 1e-9
            gradient = jacobian.T @ moments[..., 12].ravel()
            gradient += prior_weight * (parameters - initial_parameters)
            parameters = parameters - np.linalg.solve(hessian + prior_weight * identity, gradient)
        return parameters

    def compute_displacement_m(self, T_aligned: Poses, T_other: Poses) -> float:
        """Return how far `T_other` separates the surfaces that coincide under `T_aligned`.

        This is the 80th percentile along the normals, so unobservable motion does not count.
        """
        T_pairs = self._compute_pair_transforms(T_aligned)
        mask, residuals, normals = self._associate(T_pairs)
        offsets_m = ((self._compute_pair_transforms(T_other) - T_pairs) @ self._source_points).mT
        distances_m = np.abs(np.vecdot(offsets_m[mask], normalize_vectors(normals)))
        is_inlier = np.abs(residuals) < 0.03
        return float(np.percentile(distances_m[is_inlier], 80)) if is_inlier.any() else 0.0

    def _compute_pair_transforms(self, T_world_cams: Poses) -> Float[np.ndarray, "pairs 3 4"]:
        T_target_world = np.linalg.inv(T_world_cams)[self._target_indices, :3]
        return T_target_world @ T_world_cams[self._source_indices]

    def _associate(self, T_pairs: Float[np.ndarray, "pairs 3 4"]) -> tuple[np.ndarray, ...]:
        """Return the (pairs, points) match mask, and each match's residual and normal over z."""
        T_pairs = T_pairs.astype(np.float32)
        points = T_pairs @ self._source_points
        x, y, z = (self._K[self._target_indices] @ points).swapaxes(0, 1)
        x, y = x / z.clip(1e-3) + 0.5, y / z.clip(1e-3) + 0.5
        mask = (z > 0.05) & (x >= 0) & (x < SAMPLE_SIZE[0]) & (y >= 0) & (y < SAMPLE_SIZE[1])
        view_indices = self._target_indices[mask.nonzero()[0]]
        x, y, z = x[mask].astype(int), y[mask].astype(int), z[mask]
        normals = self._normals[view_indices, y // _NORMAL_STRIDE, x // _NORMAL_STRIDE]
        source_normals = (T_pairs[:, :, :3] @ self._source_normals).mT[mask]
        depth_errors = 1 - self._depths_m[view_indices, y, x] / z
        is_match = np.abs(depth_errors) < _MAX_RESIDUAL
        is_match &= np.einsum("ni,ni->n", normals, source_normals) > 0.8
        mask[mask] = is_match
        normals = normals[is_match] / z[is_match, None]
        residuals = np.einsum("ni,ni->n", normals, points.mT[mask]) * depth_errors[is_match]
        return mask, residuals, normals
