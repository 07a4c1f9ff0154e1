import pytest

from bench import recipes
from coordinator.federation import Plan
from edge_sdk import InputError
from edge_sdk.features.architecture import NAMES


def test_each_detector_has_a_default_and_each_published_one_its_papers_recipe():
    models = {name: recipes.load(name).plan.architecture.name for name in recipes.NAMES}
    assert models == {name: name for name in NAMES} | {f"paper-{name}": name for name in NAMES[1:]}
    assert recipes.load("compact").plan == Plan()


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"no recipe is called '\.\./lstm': choose from bilstm, "):
        recipes.load("../lstm")
