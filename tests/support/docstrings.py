"""Checks of docstrings."""

import inspect
import re


def undescribed_arguments(public):
    """The arguments of a function or class that have no `name:` line in its docstring."""
    described = re.findall(r"^ +\**(\w+): ", inspect.getdoc(public), re.MULTILINE)
    return [x for x in inspect.signature(public).parameters if x not in ("self", *described)]
