"""Lesson 02 trains the code that a learner has edited, and can judge the model that it ships."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from places import ROOT
from processes import PYTHON

import trainlib
from trainlib.commands.main import main
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.families.gpt import model

SHARED_EXPERT = {
    "self.top_k = top_k": "self.top_k = top_k\n        self.shared = FeedForward(width, hidden)",
    "return y.to(x.dtype), routing": "return y.to(x.dtype) + self.shared(x), routing",
}


def edited(source, edits):
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def run_job(folder, edits=None, **settings):
    """What the lesson prints as a smoke job, with `edits` made in the mixture's cell."""
    notebook = nbformat.read(ROOT / "nbs/02_moe_gpt.ipynb", 4)
    [cell] = (cell for cell in notebook.cells if cell.id == "layer")
    cell.source = edited(cell.source, edits or {})
    nbformat.write(notebook, folder / "in.ipynb")
    command = [PYTHON, "-m", "trainlib", "run", "in.ipynb", "out.ipynb"]
    for name, value in ({"preset": "smoke", "teach": False, "device": "cpu"} | settings).items():
        command += ["-p", name, str(value)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def edit(monkeypatch, tmp_path):
    """Changes the module's source, as `nbdev-export` would after an edit of the lesson."""

    def edit(edits):
        source = edited(Path(model.__file__).read_text("utf-8"), edits)
        file = tmp_path / "edited.py"
        file.write_text(source, "utf-8")
        made = runpy.run_path(str(file), run_name=f"{model.__package__}.edited")
        old = {name: getattr(model, name) for name in model.__all__}
        for module in [m for name, m in sys.modules.items() if name.startswith("trainlib.")]:
            for name, definition in old.items():
                if vars(module).get(name) is definition:
                    monkeypatch.setattr(module, name, made[name])

    return edit


def train(run, play, **settings):
    settings = {"total_steps": 3, "preview_every": 0, "device": "cpu"} | settings
    trainlib.train("gpt", "smoke", data_path=play, save_dir=run, **settings)
    return read_log(run / "train_log.csv")


def test_a_job_trains_the_edited_class_and_no_other_code_opens_it(tmp_path, play, capsys, edit):
    said = run_job(tmp_path, SHARED_EXPERT, data_path=play, save_every=10)
    assert "has been edited" in said and "the model writes" in said
    [run] = (tmp_path / "runs").iterdir()
    assert run.name.startswith("edited-")
    name = "blocks.0.mlp.shared.down.weight"
    halfway, last = (Checkpoints(run).weights(step)[name] for step in (10, 20))
    assert (last - halfway).abs().max() > 1e-3  # far more than weight decay alone would move it
    assert not (run / "export/config.json").exists()
    assert "Qwen3" not in (run / "export/README.md").read_text("utf-8")

    for command in ("generate", "eval", "export"):
        assert main([command, str(run)]) == 2
        assert "trained with other code" in capsys.readouterr().err

    edit(SHARED_EXPERT)
    assert trainlib.generate(run, "KENT:", max_new_tokens=3, device="cpu").startswith("KENT:")
    measured = trainlib.evaluate(run / "export", device="cpu")["val_loss"]
    assert measured == pytest.approx(read_json(run / "summary.json")["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "is_qwen"),
    [
        ("best / best.sum(-1, keepdim=True)", "best", False),
        ("return y.to(x.dtype), routing", "return -y.to(x.dtype), routing", False),
        ("return x + self.dropout(change)", "return x - self.dropout(change)", False),
        ("return F.linear(features", "return 2 * F.linear(features", False),
        ("return token_loss(logits", "return token_loss(2 * logits", True),
        ("penalty=alpha * imbalance", "penalty=100 * imbalance", True),
    ],
)
def test_no_shortcut_goes_round_an_edit_that_adds_no_weights(
    tmp_path, play, edit, old, new, is_qwen
):
    usual = train(tmp_path / "usual", play)["grad_norm"][0]
    edit({old: new})
    assert train(tmp_path / "edited", play)["grad_norm"][0] != pytest.approx(usual, rel=1e-4)
    assert (tmp_path / "edited/export/config.json").exists() == is_qwen


def test_the_recipe_generates_with_the_edited_step(gpt_run, edit):
    edit({"first=-1)[:, 0]": "first=-1)[:, 0] + 1e4 * (torch.arange(320) == 70)"})
    assert re.fullmatch(r"KENT:(.)\1{4}", trainlib.generate(gpt_run, "KENT:", max_new_tokens=5))


def test_a_comment_is_no_edit(gpt_run, edit):
    edit({"return y.to(x.dtype), routing": "return y.to(x.dtype), routing  # a remark"})
    assert trainlib.generate(gpt_run, "KENT:", max_new_tokens=1)


def test_usual_weights_are_refused_by_edited_code(gpt_run, edit):
    edit({"best / best.sum(-1, keepdim=True)": "best"})
    with pytest.raises(trainlib.UserError, match="trained with other code"):
        trainlib.load(gpt_run)


def test_revival_spares_a_shared_expert_and_a_dense_first_block(tmp_path, play, edit):
    dense_first = (
        "self.blocks[0].mlp = FeedForward(shape.embed_dim, 8)\n        self.norm = RMSNorm("
    )
    edit(SHARED_EXPERT | {"self.norm = RMSNorm(": dense_first})
    settings = {
        "revive_every": 2,
        "revive_below": 0.9,
        "n_experts": 64,
        "save_every": 1,
        "lr": 1e-6,
    }
    log = train(tmp_path / "run", play, keep_last=3, **settings)
    assert log["revived"][-1] > 0
    before, after = (Checkpoints(tmp_path / "run").weights(step) for step in (1, 3))
    moved = {name for name in before if (after[name] - before[name]).abs().max() > 1e-4}
    assert moved == {f"blocks.1.mlp.{name}" for name in ("router", "gate_up", "down")}


def test_use_trained_trains_nothing_and_measures_the_model_that_is_shipped(tmp_path):
    said = run_job(tmp_path, use_trained=True)
    card = (ROOT / "data_samples/trained/gpt/README.md").read_text("utf-8")
    stated = float(re.search(r"`val_bits_per_byte` \| ([\d.]+)", card)[1])
    assert float(re.search(r"this model needs ([\d.]+)", said)[1]) == pytest.approx(
        stated, abs=2e-3
    )
    assert "xz needs" in said and "ROMEO:" in said
    assert not (tmp_path / "runs").exists()
