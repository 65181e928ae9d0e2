"""experiments/ablation.py: interval coverage on simulated studies, and input validation."""

from dataclasses import replace

import numpy as np
import pytest

from ablation import AblationStudy
from ablation_scores import compare_to_control
from egoground.errors import InputError
from egoground.networks.checkpoints import load_network, save_network

ROOM_COUNT = 24
SCAN_INDICES = np.arange(ROOM_COUNT).repeat(20)


def simulate_hits(rng, run_count, mean_probabilities, room_std, seed_std):
    """Return (runs, sentences) hits in percent, with Gaussian effects per room and per seed."""
    room_effects = room_std * rng.normal(size=ROOM_COUNT)[SCAN_INDICES]
    probabilities = mean_probabilities + room_effects + seed_std * rng.normal(size=(run_count, 1))
    return 100.0 * (rng.random(probabilities.shape) < probabilities)


def simulate_comparisons(run_count, true_effect, room_std, seed_std):
    rng = np.random.default_rng(0)
    for _ in range(400):
        base_probabilities = rng.uniform(0.4, 0.6, ROOM_COUNT)[SCAN_INDICES]
        group_hits = [
            simulate_hits(rng, count, base_probabilities + effect, room_std, seed_std)
            for count, effect in ((3, 0), (run_count, true_effect), (3, -0.1))
        ]
        yield compare_to_control(group_hits[1], group_hits, SCAN_INDICES)


@pytest.mark.parametrize("run_count", [1, 3])
@pytest.mark.parametrize(("room_std", "seed_std"), [(0, 0), (0.12, 0), (0, 0.08)])
def test_interval_covers_the_true_effect(run_count, room_std, seed_std):
    results = simulate_comparisons(run_count, 0.05, room_std, seed_std)
    assert np.mean([abs(result["change"] - 5) <= result["margin"] for result in results]) >= 0.93


def test_interval_excludes_zero_for_a_large_effect():
    results = simulate_comparisons(3, 0.1, 0, 0)
    assert np.mean([result["change"] > result["margin"] for result in results]) > 0.9


def test_interval_without_seed_variance_is_a_student_t_interval():
    control_hits, hits = np.zeros((2, 3)), np.array([[0.0, 0.0, 100.0]])
    result = compare_to_control(hits, [control_hits, hits], np.array([4, 7, 9]))
    assert result == pytest.approx({"change": 100 / 3, "margin": 4.3027 * 100 / 3}, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"jobs": 0}, "be positive"), ({"longer": 0}, "be positive"), ({}, "not a directory")],
)
def test_study_rejects_invalid_options_before_writing(tmp_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        AblationStudy(tmp_path / "rooms", tmp_path / "out", **options).run()
    assert not any(tmp_path.iterdir())


def test_study_resumes_only_with_the_same_initial_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(AblationStudy, "train_variant", lambda *_, **__: None)
    study = AblationStudy(tmp_path, tmp_path / "out")
    study.pretrain_baseline()
    study.pretrain_baseline()
    other_network = load_network(tmp_path / "out" / "first.safetensors")
    next(other_network.parameters()).data += 1
    save_network(other_network, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="another --start"):
        replace(study, start=str(tmp_path / "other.safetensors")).pretrain_baseline()
