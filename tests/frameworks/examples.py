"""Runs the examples of a page under docs/."""

import re
from pathlib import Path

_DOCS = Path(__file__).parents[2] / "docs"
_BLOCK_OR_HEADING = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]+)$", re.MULTILINE | re.DOTALL)


def example(page, heading, replacements=None):
    """The Python blocks under a heading, as one program whose line numbers are the page's.

    `replacements` maps text in them, such as a URL, to the test's own.
    """
    text, program, current = (_DOCS / page).read_text(), "", None
    for match in _BLOCK_OR_HEADING.finditer(text):
        language, code, title = match.groups()
        current = title or current
        if language == "python" and current == heading:
            program += "\n" * (text.count("\n", 0, match.start(2)) - program.count("\n")) + code
    assert program, f"{page} has no Python under {heading!r}"
    for old, new in (replacements or {}).items():
        assert old in program, f"the example under {heading!r} has no {old!r}"
        program = program.replace(old, new)
    return program


def run_example(page, heading, replacements=None, **names):
    """Runs `example` in this process, with `names` defined. Returns its variables."""
    variables = {"__name__": "example", **names}
    exec(compile(example(page, heading, replacements), str(_DOCS / page), "exec"), variables)
    return variables
