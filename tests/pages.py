"""Runs a page of the docs from top to bottom."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


def run_page(page, cli, capsys):
    """Each Python block must print the text block after it, and each command succeed. Returns what those printed."""
    variables, printed = {"__name__": "page"}, {}
    for language, code, shown in _BLOCK.findall((DOCS / page).read_text()):
        if language == "python":
            exec(code, variables)
            assert capsys.readouterr().out == shown, code
            continue
        for line in code.splitlines():
            result = cli(*shlex.split(line.removeprefix("tiercache ")))
            assert result.code == 0, (line, result.err)
            printed[line] = result.out
    return printed
