"""The checks of lesson 01b's exercises accept the solutions, and refuse plausible mistakes."""

from pathlib import Path

import matplotlib
import nbformat
import pytest
import torch

CELLS = nbformat.read(Path(__file__).parents[1] / "nbs/01b_transformer.ipynb", 4).cells
SOURCES = {cell.id: cell.source for cell in CELLS if cell.cell_type == "code"}
MISTAKES = {  # for each exercise, changes to its solution
    1: [("-math.inf", "0"), ("logits < logits", "logits <= logits"), (".softmax(-1)", ".exp()")],
    2: [
        (".triu(1)", ".tril(-1)"),
        (" / math.sqrt(q.size(-1))", ""),
        ("sqrt(q.size(-1))", "sqrt(q.size(-1) * heads)"),
        (".softmax(-1)", ".softmax(-2)"),
        (".transpose(0, 1).flatten(1)", ".reshape(3, -1)"),
    ],
    3: [
        ("x + attention(norm(x))", "norm(x + attention(x))"),
        (".mean(-1, keepdim=True)", ".mean()"),
        (".mean(-1", ".sum(-1"),
        ("x + mlp(norm(x))", "mlp(norm(x))"),
    ],
    4: [
        ("ids[1:]", "ids[:-1]"),
        ("optimizer.zero_grad()", "pass"),
        ("table[ids[:-1]]", "table[ids[:-1]].softmax(-1)"),
    ],
    5: [("RotaryAttention", "Peeking"), ("hidden=152", "hidden=256")],
}


@pytest.fixture(scope="module")
def lesson():
    """The lesson's names, after a brief run of all its cells."""
    matplotlib.use("Agg")
    names = {"In": [SOURCES["parameters"]], "preset": "smoke", "device": "cpu"}
    with torch.random.fork_rng([]):
        for name, source in SOURCES.items():
            if name != "parameters":
                exec(source.replace("plt.show()", "plt.close()"), names)
    torch.set_printoptions(profile="default")
    return names


def verdict(source, lesson, capsys):
    capsys.readouterr()
    exec(source, dict(lesson))
    return capsys.readouterr().out


def test_01b_has_mistakes_listed_for_every_exercise():
    assert [f"exercise-{n}" for n in MISTAKES] == [n for n in SOURCES if "exercise" in n]


@pytest.mark.parametrize("number", MISTAKES)
def test_01b_accepts_a_solution_and_not_the_cell_as_it_comes(lesson, capsys, number):
    assert verdict(SOURCES[f"solution-{number}"], lesson, capsys) == "Correct.\n"
    assert verdict(SOURCES[f"exercise-{number}"], lesson, capsys).startswith("Not ")


@pytest.mark.parametrize(
    ("number", "right", "wrong"), [(n, *change) for n in MISTAKES for change in MISTAKES[n]]
)
def test_01b_explains_a_wrong_answer(lesson, capsys, number, right, wrong):
    solution = SOURCES[f"solution-{number}"]
    assert solution.count(right) == 1
    said = verdict(solution.replace(right, wrong), lesson, capsys)
    assert all(part in said for part in ("went in", "was expected", "What came", "Hint: "))
