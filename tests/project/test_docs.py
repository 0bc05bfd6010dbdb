"""Every command in the docs and in the scripts' headers parses against the real flags, and every link resolves."""

import functools
import re
import runpy
import shlex
import sys

import pytest
import tyro
from helpers import ROOT, SCRIPTS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
HEADERS = [ROOT / f"{script}.py" for script in (*SCRIPTS, "sample", "grpo", "distill", "plumbing/export/saving")]
OURS = r"(?:sft|reward|dpo|ppo|grpo|distill|sample)(?:\.py)?|(?:examples|benchmarks|plumbing)\.[\w.]+"
COMMAND = re.compile(
    rf"(?:^ *|`|srun )(?:\S*python|torchrun)(?: --\S+ \S+)*(?: +-m)? +({OURS})(?=[ `]|$)([^`\n]*)", re.M
)


def commands():
    texts = [re.sub(r"\s*\\\n\s*", " ", path.read_text()) for path in PAGES + HEADERS if path.name != "CHANGELOG.md"]
    return sorted(
        {
            match.groups()
            for text in texts
            for match in COMMAND.finditer(text)
            if "…" not in match[2] and match[0][0] + match[2] != "`"
        }
    )


class Parsed(BaseException):
    pass


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(("module", "flags"), commands())
def test_a_documented_command_parses(module, flags, monkeypatch):
    cli = tyro.cli

    def parse_only(target, **options):
        if not isinstance(target, type):
            target = functools.wraps(target)(lambda *args, **kwargs: None)
        cli(target, **options)
        raise Parsed

    monkeypatch.setattr(tyro, "cli", parse_only)
    # A script that fails while a thread is running ends its process, which here is pytest's.
    monkeypatch.setattr("plumbing.launch.ending.exit_after", lambda *_: None)
    monkeypatch.setattr(sys, "argv", [module, *shlex.split(re.sub(r"\$\w+", "1", flags), comments=True)])
    with pytest.raises(Parsed):
        runpy.run_module(module.removesuffix(".py"), run_name="__main__", alter_sys=True)


def test_commands_are_found_for_every_script():
    assert {module for module, _ in commands()} >= {f"{script}.py" for script in SCRIPTS} | {"grpo.py"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], file
