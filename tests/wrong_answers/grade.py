"""The last cell of a lesson under test: its checks must accept solutions and explain mistakes.

Beside this file, each lesson has a list of plausible mistakes for each exercise. A mistake is a
piece of the solution, and what to put in its place.
"""

import io
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import nbformat


def verdict(source, names):
    with redirect_stdout(io.StringIO()) as said:
        exec(source, dict(names))
    return said.getvalue()


def grade(notebook, names):
    assert not names["lesson"].edits, "The library differs from this lesson. Run nbdev-export."
    sources = {cell.id: cell.source for cell in nbformat.read(notebook, 4).cells}
    listed = Path(__file__).with_name(Path(notebook).stem.split("_")[0] + ".toml")
    mistakes = tomllib.loads(listed.read_text("utf-8"))
    exercises = [name for name in sources if name.startswith("exercise-")]
    assert [f"exercise-{number}" for number in mistakes] == exercises
    for number, changes in mistakes.items():
        *_, last_line = sources[f"exercise-{number}"].splitlines()  # which calls the check
        solution = sources[f"solution-{number}"]
        assert verdict(solution, names) == "", "It would be read as a verdict on the exercise."
        solution += f"\n{last_line}"
        assert (said := verdict(solution, names)).endswith("Correct.\n"), (number, said)
        said = verdict(sources[f"exercise-{number}"], names)
        assert "Not answered yet" in said or "Not right yet" in said, (number, said)
        assert len(changes) >= 2, number
        for right, wrong in changes:
            assert solution.count(right) == 1, (number, right)
            said = verdict(solution.replace(right, wrong), names)
            parts = ("What went in", "What was expected", "What came", "Hint: ")
            assert all(part in said for part in parts), (number, wrong, said)
