"""The manual's examples run.

The blocks of a page run in order, in one namespace and one empty folder that has a copy of `examples/`:

- every `python` block;
- every `netbuilder ...` command in a `sh` block;
- a block of another language whose first line is a comment with a file's name, such as `# net.yaml`, is saved so.

`<!-- not run: the reason -->` on the line above a block leaves it out. Its Python must still compile.
"""

import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCE = re.compile(
    r"^(?P<skip> *<!-- not run: .+ -->\n+)?(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?)(?P=indent)```$",
    re.MULTILINE,
)
_SHELLS = ("sh", "bash", "shell", "console")


@dataclass
class Block:
    language: str
    code: str
    line: int
    runs: bool


def blocks_of(text):
    return [
        Block(m["language"], textwrap.dedent(m["code"]), text.count("\n", 0, m.start("code")), not m["skip"])
        for m in _FENCE.finditer(text)
    ]


def commands_of(code):
    """The `netbuilder` commands of a shell block, spelt so that they use this interpreter."""
    lines = (line.removeprefix("$ ") for line in code.replace("\\\n", " ").splitlines())
    found = (re.fullmatch(r"(?:python3? -m )?netbuilder( .*)", line) for line in lines)
    return [f"{shlex.quote(sys.executable)} -m netbuilder{match[1]}" for match in found if match]


def run_page(page, namespace):
    for block in blocks_of(page.read_text(encoding="utf-8")):
        if block.language == "python":
            code = compile("\n" * block.line + block.code, str(page), "exec")  # tracebacks show the page's lines
            if block.runs:
                exec(code, namespace)
        elif block.runs and block.language in _SHELLS:
            for command in commands_of(block.code):
                result = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=600)
                assert result.returncode == 0, f"{page.name}, line {block.line}: {command}\n{result.stderr}"
        elif block.runs and (name := re.match(r"# ([\w-]+\.\w+)\n", block.code)):
            Path(name[1]).write_text(block.code[name.end() :], encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    from netbuilder import workspace

    if any(block.runs and "import torch" in block.code for block in blocks_of(page.read_text(encoding="utf-8"))):
        pytest.importorskip("torch")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    module = types.ModuleType(f"docs_{page.stem}")  # a real module, for pickle and dataclasses
    monkeypatch.setitem(sys.modules, module.__name__, module)
    workspace.ResetWorkspace()
    try:
        run_page(page, vars(module))
    finally:
        workspace.ResetWorkspace()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", _FENCE.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("block", "error"), [("python\n1 / 0", ZeroDivisionError), ("sh\nnetbuilder --no-such-option", AssertionError)]
)
def test_a_broken_example_fails_unless_it_is_marked(block, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"<!-- not run: it is broken -->\n```{block}\n```\n")
    run_page(page, {})
    page.write_text(f"Text\n\n```{block}\n```\n")
    with pytest.raises(error):
        run_page(page, {})
