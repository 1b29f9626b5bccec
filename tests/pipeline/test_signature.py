"""The signature and the docstring of `roboshard.build` agree with the settings that a build has."""

import inspect
import re
from dataclasses import fields

import pytest

from roboshard import ConfigError, build
from roboshard.pipeline.argument_types import BuildOptions
from roboshard.pipeline.recipe import Recipe
from tests.docstrings import documented_arguments

PARAMETERS = inspect.signature(build).parameters
SETTINGS = [field.name for field in fields(Recipe)]


def values_in_effect(recipe):
    """A recipe's settings, with the defaults filled in that it leaves as None."""
    return vars(recipe) | {"val_ratio": recipe.ratio, "jpeg_quality": recipe.jpeg, "jpeg_chroma": recipe.jpeg}


def test_every_setting_is_a_parameter_and_is_documented():
    assert set(PARAMETERS) == {"source", "store", "config", "progress", *SETTINGS}
    assert list(documented_arguments(build)) == list(PARAMETERS)


def test_the_overloads_have_the_types_of_the_signature():
    types = {name: parameter.annotation for name, parameter in PARAMETERS.items()}
    del types["source"], types["store"], types["dry_run"]
    assert BuildOptions.__annotations__ == types


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_not_given_by_default_and_its_stated_default_is_true(name):
    assert PARAMETERS[name].default is None  # any other value would override a recipe file and --like
    stated = re.search(r'Default: `"?(.*?)"?`', documented_arguments(build)[name])
    if stated:
        assert values_in_effect(Recipe.parse({name: stated[1]})) == values_in_effect(Recipe())
    else:
        assert getattr(Recipe(), name) in (None, (), {})


@pytest.mark.parametrize("value", [4, None])
def test_a_misspelt_option_is_refused_with_a_suggestion(value):
    with pytest.raises(ConfigError, match=r"There is no build setting 'chunks'\. Did you mean 'chunk'"):
        build("source", "store", chunks=value)
