"""Describes a tree's public names. Run as a script in a release's folder, it also makes that release's runs."""

import ast
import contextlib
import importlib
import inspect
import json
import os
import re
import sys
from pathlib import Path


def _parameters(thing):
    """Name, kind and default of each, or None for what takes no arguments of ours."""
    if not (inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception))):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else _stable(p.default)] for p in parameters]


def _stable(default):
    return re.sub(r" at 0x\w+", "", repr(default))


def defined(root):
    """Every public name that the tree's modules define, as MODULE:NAME or MODULE:CLASS.MEMBER."""
    for path in sorted(
        p for folder in (".", "fastpath", "plumbing", "examples") for p in Path(root, folder).glob("*.py")
    ):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        for node in ast.parse(path.read_text()).body:
            names = [target.id for target in getattr(node, "targets", []) if isinstance(target, ast.Name)]
            names += [node.target.id] if isinstance(node, ast.AnnAssign) else []
            names += [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []
            names += [each.name for each in getattr(node, "names", []) if each.asname == each.name]  # a re-export
            if isinstance(node, ast.ClassDef):
                names += [f"{node.name}.{each.name}" for each in node.body if isinstance(each, ast.FunctionDef)]
            yield from (f"{module}:{name}" for name in names if not re.search(r"(^|\.)_", name))


def describe(name):
    module, _, path = name.partition(":")
    thing = importlib.import_module(module)
    for part in path.split("."):
        thing = getattr(thing, part)
    return _parameters(thing)


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    from plumbing import launch

    assert Path(launch.__file__).is_relative_to(Path.cwd())
    Path("names.json").write_text(json.dumps({name: describe(name) for name in defined(Path.cwd())}))
    for script, words, failing in json.loads(sys.argv[1]):
        module, os.environ["FAILING"] = importlib.import_module(script), failing
        with contextlib.suppress(launch.UserError) if failing else contextlib.nullcontext():
            module.main(launch.parse(module.Args, words))
