import pytest

from bench import recipes
from coordinator.training.plan import Plan
from edge_sdk import InputError
from edge_sdk.features.architecture import NAMES


def test_each_detector_has_a_default_and_each_published_one_its_papers_recipe():
    models = {name: recipes.load(name).plan.architecture.name for name in recipes.NAMES}
    assert models == {name: name for name in NAMES} | {f"paper-{name}": name for name in NAMES[1:]}
    assert recipes.load("compact").plan == Plan()


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"no recipe is called '\.\./lstm': choose from bilstm, "):
        recipes.load("../lstm")


def test_a_users_file_is_loaded_as_a_recipe(tmp_path):
    path = tmp_path / "own.toml"
    path.write_text('gateways = 5\n[plan]\nrounds = 7\narchitecture.name = "bilstm"', "utf-8-sig")
    recipe = recipes.load(str(path), rounds=2)
    assert (recipe.gateways, recipe.plan.rounds, recipe.plan.architecture.name) == (5, 2, "bilstm")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[plan]\nlocal = { stpes = 3 }", "plan, local: .* `stpes` here: did you mean `steps`"),
        ("alpha = inf", "alpha: Expected"),
        ("[plan", ".*line 1|.*end of document"),
    ],
)
def test_a_mistake_in_a_recipe_is_named_with_its_file(tmp_path, text, cause):
    (tmp_path / "own.toml").write_text(text)
    with pytest.raises(InputError, match=f"own.toml: ({cause})"):
        recipes.load(str(tmp_path / "own.toml"))
