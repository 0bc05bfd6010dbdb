"""grpo.py under its earlier name, for `python -m examples.grpo` and `import examples.grpo`.

The script's code runs in this module, so a fork that replaces one of its functions here still changes the loop.
The one difference: --log-kl is on, so `kl` is reported at --kl-coef 0 too.
"""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from typing import Any

_spec: Any = importlib.util.spec_from_file_location("examples.grpo", Path(__file__).parent.parent / "grpo.py")
_script = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_script)


@dataclasses.dataclass(frozen=True)
class Args(_script.Args):  # type: ignore[name-defined]
    log_kl: bool = True
    """At --kl-coef 0, load the reference all the same, to report `kl`."""


vars(_script)["Args"] = Args
if __name__ == "__main__":
    _script.cli()
