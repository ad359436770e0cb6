"""What each recipe holds out, and its evaluation."""

import pytest
import small
from run_folders import every_recipe
from small import COLOURS, train

from trainlib.data.records import Record, Records, hold_out
from trainlib.data.sources import Files
from trainlib.recipes.catalog import find_recipe


def parts(name, run):
    return find_recipe(name).load(run, device="cpu").data()


@pytest.mark.parametrize(
    ("name", "write", "held"),
    [
        ("flow", small.pictures, ["pink", "grey"]),
        ("tts", small.shards, [11, 12]),
        ("tts", small.recordings, [7, 8]),
    ],
)
def test_a_val_path_inside_the_data_is_not_trained_on(tmp_path, name, write, held):
    data, val = write(tmp_path / "data"), write(tmp_path / "data/val", held)
    if write is small.recordings:  # the outer table lists every clip
        with (data / "metadata.csv").open("a") as table:
            table.write("\nval/0.ogg,one 7\nval/1.ogg,one 8")
    train(name, tmp_path / "run", data_path=data, val_path=val)
    assert [len(part) for part in parts(name, tmp_path / "run")] == [6, 2]


@every_recipe
def test_a_val_path_that_is_the_data_gets_a_notice(name, trained, tmp_path, capsys):
    data, _ = trained(name)
    train(name, tmp_path, data_path=data, val_path=data, total_steps=1)
    assert capsys.readouterr().out.count("val_loss is not a held-out measure") == 1


@pytest.mark.parametrize("kind", ["chat", "seq2seq", "pictures", "recordings", "shards", "files"])
def test_all_copies_of_a_row_fall_on_one_side(tmp_path, kind):
    name = {"pictures": "flow", "recordings": "tts", "shards": "tts", "files": "gpt"}.get(
        kind, kind
    )
    copies = [0] * 16 + [1] * 4 + [2]  # so that a side's size tells which rows it has
    if kind == "files":
        copies, data = [*range(4)] * 3, tmp_path / "data"
        data.mkdir()
        for number, row in enumerate(copies):
            (data / f"{number}.txt").write_text(f"The cat is {COLOURS[row]}. " * 40)
    elif kind in ("chat", "seq2seq"):
        file = tmp_path / ("a.txt" if kind == "chat" else "a.jsonl")
        data = small.rows(name, file, [COLOURS[row] for row in copies])
    else:
        rows = [COLOURS[row] if kind == "pictures" else row + 4 for row in copies]
        data = getattr(small, kind)(tmp_path / "data", rows)
    train(name, tmp_path / "run", data_path=data, val_share=0.3, total_steps=1)
    kept, held = parts(name, tmp_path / "run")
    if kind == "files":
        kept, held = (part.tokenizer.decode(part.tokens.tolist()) for part in (kept, held))
        assert [colour in kept for colour in COLOURS[:4]] == [c not in held for c in COLOURS[:4]]
    else:
        assert len(held) in (1, 4, 16) and len(kept) + len(held) == 21


def test_each_split_seed_holds_out_another_stretch():
    text = Records.of([Record("a.txt", "", key="a", span=(0, 100_000))], Files())
    stretches = [hold_out(text, 0.05, seed)[0].span for seed in range(60)]
    assert len(set(stretches)) == 60 and {stop - start for start, stop in stretches} == {5000}
    assert stretches[:2] == [(95_000, 100_000), (90_000, 95_000)]


@every_recipe
@pytest.mark.parametrize("training", [False, True])
def test_evaluating_leaves_a_model_in_its_mode(name, trained, training):
    recipe = find_recipe(name).load(trained(name)[1], device="cpu")
    recipe.set_training(training)
    before = [module.training for module in recipe.model.modules()]
    recipe.evaluate()
    assert [module.training for module in recipe.model.modules()] == before
