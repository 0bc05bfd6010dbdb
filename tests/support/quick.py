"""Work that `helpers.run` leaves out, since a thousand tiny runs would repeat it. It changes no result."""

import contextlib
import copy
import functools
import inspect
import os

import docstring_parser
import pytest
import torch

from plumbing import launch, models
from plumbing.models import loading, probe

UNCHANGING = "unchanging"  # a file of this name marks the models beside it
_PARSE, _CHOOSE, _FIND_SOURCE = docstring_parser.parse_from_object, probe.choose_paths, inspect.findsource
_CHOOSE_SAMPLER = probe.choose_sampler
_parsed, _source_of, _chosen = functools.cache(_PARSE), functools.cache(_FIND_SOURCE), {}


def _device_kind():
    return probe._has_varlen, probe._varlen_obstacle, torch.cuda.is_available() and torch.cuda.get_device_capability()


def _once(choose):
    """The real start-up check runs once in this process for each architecture that takes the fast path."""

    def remembered(model, max_length, name, *others):
        config = {key: value for key, value in model.lm.config.to_dict().items() if key != "_name_or_path"}
        key = (choose, type(model), type(model.lm), repr(config), max_length, others, model.paths, _device_kind())
        if all(launch.gather(key in _chosen)):
            model.take(_chosen[key][0])
            return _chosen[key][1].format(name)
        line = choose(model, max_length, name, *others)
        if model.packed and (model.own_cache or choose is _CHOOSE):
            _chosen[key] = model.paths, line.replace(name, "{0}")
        return line

    return remembered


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
        patch.setattr(probe, "choose_paths", _once(_CHOOSE))
        patch.setattr(probe, "choose_sampler", _once(_CHOOSE_SAMPLER))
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
