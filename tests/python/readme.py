"""The code in the manual, and the blocks of README.md as one shell session."""

import re
import shlex

from .support import ROOT


def code_blocks(page="README.md"):
    """The language and the text of each block, in order."""
    text = (ROOT / page).read_text()
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert 2 * len(blocks) == text.count("```"), "a code block was not understood"
    return blocks


def migrations():
    """The old code, if it is code, and the new code of each row of the migration table."""
    section = (ROOT / "docs" / "python.md").read_text().partition("\n## Migration\n\n")[2]
    table = section.split("\n\n")[1]
    rows = [line.split(" | ")[:2] for line in table.splitlines()[2:]]
    return [(old[3:-1] if old.startswith("| `") else "", new[1:-1]) for old, new in rows]


def session(stand_ins, run_python):
    """A bash script of every block.

    `stand_ins` maps the commands that cannot run as they are written to what runs in their place.
    `run_python` is the command that gets each Python block as its last argument.
    """
    unused = dict(stand_ins)
    lines = ["set -eo pipefail"]
    for language, code in code_blocks():
        if language == "python":
            lines.append(f"{run_python} {shlex.quote(code)}")
            continue
        assert language == "sh", f"nothing here runs a block of {language!r}"
        for line in code.splitlines():
            command = line.partition(" #")[0].strip()
            # bash would go on after a failure on the left of &&.
            lines += [unused.pop(command, line), '[ "$?" = 0 ]']
    assert not unused, "the README no longer has these commands"
    return "\n".join(lines)
