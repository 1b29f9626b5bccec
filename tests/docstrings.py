"""Reads docstrings, for the tests that compare them with signatures."""

import inspect
import re


def documented_arguments(function):
    """The text under `Args:` for each argument, on one line, by the argument's name without any stars."""
    after_args = inspect.getdoc(function).partition("Args:\n")[2]
    section = re.split(r"^\S", after_args, maxsplit=1, flags=re.MULTILINE)[0]  # up to the next heading
    entries = re.findall(r"^    \**(\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    texts = {name: " ".join(text.split()) for name, text in entries}
    assert len(texts) == len(entries), "an argument is documented twice"
    return texts
