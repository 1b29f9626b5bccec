"""The signatures and docstrings of `fit` and `load_policy`, against the records that define the settings."""

import ast
import inspect
import re
from dataclasses import asdict

import pytest

from roboshard import Augment, ConfigError, fit, load_policy
from roboshard.loaders.options import OrderOptions, ReadOptions, ViewOptions
from roboshard.train.loop import loader_options
from roboshard.train.loop.config import TrainConfig
from tests.docstrings import documented_arguments


def named_parameters(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD}


def setting_defaults():
    """Each setting's default, from the record that it is a field of."""
    of_loader = asdict(ViewOptions()) | asdict(OrderOptions()) | asdict(ReadOptions())
    of_loader |= {f"augment_{name}": default for name, default in asdict(Augment()).items()}
    return asdict(TrainConfig()) | {name: of_loader[name] for name in loader_options.KEYS}


@pytest.mark.parametrize("function", [fit, load_policy])
def test_every_argument_is_typed_and_documented(function):
    parameters = named_parameters(function)
    assert list(documented_arguments(function)) == list(inspect.signature(function).parameters)
    assert [name for name, parameter in parameters.items() if parameter.annotation is parameter.empty] == []


def test_fit_names_every_setting_and_no_other():
    assert set(named_parameters(fit)) == {"refs", "output", "resume", "config", *setting_defaults()}


def test_fit_passes_on_no_value_that_the_caller_did_not_give():
    """A default in the signature would override the value from `config`, `init` or the resumed run."""
    assert {parameter.default for parameter in named_parameters(fit).values()} == {None}


def test_fit_documents_the_defaults_of_the_settings():
    documented = {}
    for name, text in documented_arguments(fit).items():
        match = re.search(r"Default: (.+)\.$", text)
        if match:
            documented[name] = ast.literal_eval(match[1])
    assert documented == {
        name: default for name, default in setting_defaults().items() if default not in (None, (), {})
    }


@pytest.mark.parametrize("value", [3, None])
def test_a_misspelled_option_is_refused_with_the_nearest_name(tmp_path, value):
    with pytest.raises(ConfigError, match=r"There is no training setting 'stpes'\. Did you mean 'steps'\?"):
        fit(tmp_path / "store", tmp_path / "run", stpes=value)
