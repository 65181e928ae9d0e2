import pytest

from egoground.errors import InputError
from egoground.training.overrides import apply_overrides, iterate_fields
from egoground.training.recipe import RECIPES


def compute_learning_rates(recipe, steps):
    return [recipe.compute_learning_rate(step, epoch_steps=10) for step in steps]


def test_learning_rate_schedules_match_the_papers():
    step_decay_rates = compute_learning_rates(RECIPES["proxy"], (0, 79, 80, 109, 110, 119))
    assert step_decay_rates == pytest.approx([5e-4, 5e-4, 5e-5, 5e-5, 5e-6, 5e-6])
    cosine_rates = compute_learning_rates(RECIPES["spatio-aware"], (0, 120, 240))
    assert cosine_rates == pytest.approx([5e-4, 2.5e-4, 0])
    warmup_recipe = apply_overrides(RECIPES["baseline"], {"optimiser.warmup_steps": 4})
    assert compute_learning_rates(warmup_recipe, (0, 4)) == pytest.approx([1e-4, 5e-4])


def test_apply_overrides_sets_fields_and_adds_or_removes_modules():
    assert all(apply_overrides(recipe, {}) == recipe for recipe in RECIPES.values())
    assert apply_overrides(RECIPES["baseline"], {"network.proxy.grid": 10}).network.proxy.grid == 10
    assert apply_overrides(RECIPES["combined"], {"network.proxy": "off"}).network.proxy is None


def test_iterate_fields_yields_docstrings_of_nested_configs():
    docstrings = {name: docstring for name, _, docstring in iterate_fields()}
    assert docstrings["network.proxy.grid"] == "Table 4: number of cluster centers along each axis."


@pytest.mark.parametrize(
    ("overrides", "field_name"),
    [
        ({"epochs": 0}, "epochs"),
        ({"optimiser.rate": float("nan")}, "rate"),
        ({"augmentation.flip": True}, "flip"),
        ({"network.depth": 3}, "network.depth"),
    ],
)
def test_apply_overrides_names_the_invalid_field(overrides, field_name):
    with pytest.raises(InputError, match=field_name):
        apply_overrides(RECIPES["baseline"], overrides)
