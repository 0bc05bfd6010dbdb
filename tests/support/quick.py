"""Work that `helpers.run` leaves out, since a thousand tiny runs would repeat it. It changes no result."""

import contextlib
import copy
import functools
import inspect
import os

import docstring_parser
import pytest

from plumbing import models
from plumbing.models import loading, spec

UNCHANGING = "unchanging"  # a file of this name marks the models beside it
_PARSE, _FIND_SOURCE = docstring_parser.parse_from_object, inspect.findsource
_parsed, _source_of = functools.cache(_PARSE), functools.cache(_FIND_SOURCE)


def _once_for_the_usual_models(load):
    """conftest.py's models never change, and a copy of one takes a tenth of the time that loading it does."""
    remembered = functools.cache(load)

    def copied(source, *args, **kwargs):
        is_usual = os.path.exists(os.path.join(os.path.dirname(source.name), UNCHANGING))
        return copy.deepcopy(remembered(source, *args, **kwargs)) if is_usual else load(source, *args, **kwargs)

    return load, copied


_HOMES = {"load_weights": loading, "load_config": spec}
_LOADERS = {name: _once_for_the_usual_models(getattr(models, name)) for name in _HOMES}


@contextlib.contextmanager
def quickly():
    with pytest.MonkeyPatch.context() as patch:
        for name, (load, copied) in _LOADERS.items():
            if getattr(_HOMES[name], name) is load:  # unless a test has put its own
                for owner in (models, loading, _HOMES[name]):
                    patch.setattr(owner, name, copied)
        yield


@contextlib.contextmanager
def remembered_docstrings():
    """tyro reads a script's source again for each command line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(docstring_parser, "parse_from_object", _parsed)
        patch.setattr(inspect, "findsource", _source_of)
        yield
