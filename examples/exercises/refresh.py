"""After a script changes, write each fork's diff against it again.

    python -m examples.exercises.refresh

To change a fork, `git apply` its diff, edit the script, and save `git diff` over the diff.
"""

import difflib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import tyro

_ROOT = Path(__file__).parent.parent.parent


def applied(diff: Path, folder: Path, root: Path = _ROOT) -> Path:
    """A copy of the diff's script in `folder`, with the diff applied. Lines near a change may have changed."""
    (name,) = re.findall(r"^\+\+\+ b/(\S+)", diff.read_text(), re.MULTILINE)
    shutil.copy(root / name, folder)
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)  # or git would look for a repository above
    if subprocess.run(["git", "apply", "-C1", diff.resolve()], cwd=folder).returncode:
        raise SystemExit(f"error: {name} has changed where {diff.name} does; update that diff by hand")
    return folder / name


def difference(script: Path, fork: Path) -> str:
    sides = [path.read_text().splitlines(keepends=True) for path in (script, fork)]
    return "".join(difflib.unified_diff(sides[0], sides[1], f"a/{script.name}", f"b/{script.name}"))


def main(root: Path = _ROOT) -> None:
    for diff in sorted(root.glob("examples/exercises/*.diff")):
        with tempfile.TemporaryDirectory() as folder:
            fork = applied(diff, Path(folder), root)
            fresh = difference(root / fork.name, fork)
        print(f"{diff.name}: {'unchanged' if fresh == diff.read_text() else 'written again'}")
        diff.write_text(fresh)


if __name__ == "__main__":
    tyro.cli(main)
