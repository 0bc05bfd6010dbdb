"""Work that `helpers.run` leaves out, since a thousand tiny runs would repeat it. It changes no result."""

import contextlib
import copy
import functools
import inspect
import os

import docstring_parser
import pytest

from plumbing import models
from plumbing.models import loading

UNCHANGING = "unchanging"  # a file of this name marks the models beside it
_PARSE, _FIND_SOURCE = docstring_parser.parse_from_object, inspect.findsource
_parsed, _source_of = functools.cache(_PARSE), functools.cache(_FIND_SOURCE)


def _once_for_the_usual_models(load):
    """conftest.py's models never change, and a copy of one takes a tenth of the time that loading it does."""
    remembered = functools.cache(load)

    def copied(name, *args, **kwargs):
        is_usual = os.path.exists(os.path.join(os.path.dirname(name), UNCHANGING))
        return copy.deepcopy(remembered(name, *args, **kwargs)) if is_usual else load(name, *args, **kwargs)

    return load, copied


_LOADERS = {name: _once_for_the_usual_models(getattr(models, name)) for name in ("load_pretrained", "load_config")}


@contextlib.contextmanager
def quickly():
    with pytest.MonkeyPatch.context() as patch:
        for name, (load, copied) in _LOADERS.items():
            for owner in (models, loading) if getattr(loading, name) is load else ():  # unless a test has put its own
                patch.setattr(owner, name, copied)
        yield


@contextlib.contextmanager
def remembered_docstrings():
    """tyro reads a script's source again for each command line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(docstring_parser, "parse_from_object", _parsed)
        patch.setattr(inspect, "findsource", _source_of)
        yield
