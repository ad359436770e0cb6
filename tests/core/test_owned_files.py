"""trainlib deletes and overwrites only what it wrote."""

import os
import shutil

import pytest
import small
import toy
from run_folders import every_recipe, posix, put
from small import RECIPES, contents, generate, train
from toy import At

import trainlib
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.errors import Stopped, UserError
from trainlib.core.files import MANIFEST, own_folder
from trainlib.data.files import every_file
from trainlib.recipes.catalog import find_recipe


@pytest.mark.parametrize(
    "mine", ["assets/a.txt", "export/a.txt", "samples/a.txt", "checkpoints/a.txt", "skipped.txt"]
)
def test_files_put_in_after_a_failed_start_stay_and_count_as_data(tmp_path, play, mine):
    with pytest.raises(UserError, match="does not exist"):
        train("gpt", tmp_path, data_path=tmp_path / "misspelt.txt")
    file = put(tmp_path / mine)
    with pytest.raises(UserError, match=f"has its own {mine.split('/')[0]}"):
        train("gpt", tmp_path, data_path=play)
    assert file.read_text() == "mine" and every_file(tmp_path) == [file]


def test_a_start_that_failed_after_preparing_is_tried_again_unless_files_were_added(tmp_path):
    data = small.data_for("flow", tmp_path)
    put(data / "broken.png")
    put(data / "broken.txt")
    for _ in range(2):
        with pytest.raises(UserError, match="fused_backward cannot"):
            train("flow", tmp_path / "run", data_path=data, fused_backward=True, grad_clip=1)
    assert (tmp_path / "run/skipped.txt").exists()
    note = put(tmp_path / "run/assets/vae/note.txt")
    with pytest.raises(UserError, match="has its own assets"):
        train("flow", tmp_path / "run", data_path=data)
    note.unlink()
    assert train("flow", tmp_path / "run", data_path=data)["step"] == 4


@every_recipe
def test_exporting_again_keeps_added_and_edited_files(own, capsys):
    export = own[1] / "export"
    before = set(contents(export))
    added = [put(export / name) for name in (".git/HEAD", "model.gguf", "README.md")]
    trainlib.export(own[1], 2, device="cpu")
    assert "kept as README.md.kept-1" in capsys.readouterr().out
    assert "| `step` | 2 |" in added.pop().read_text("utf-8")
    assert all(file.read_text() == "mine" for file in [*added, export / "README.md.kept-1"])
    assert set(contents(export)) - before == {".git/HEAD", "model.gguf", "README.md.kept-1"}


def test_pruning_leaves_a_users_file_in_a_checkpoint(tmp_path):
    note = tmp_path / "checkpoints/step_000001/notes.txt"
    toy.train(tmp_path, None, [At(2, lambda: put(note))], save_every=1, keep_last=1)
    assert list(note.parent.iterdir()) == [note] and Checkpoints(tmp_path).steps() == [8]


@posix
@pytest.mark.parametrize("name", ["gpt"])
def test_an_export_that_is_a_link_is_written_through_it(name, own, tmp_path):
    export = own[1] / "export"
    shutil.rmtree(export)
    readme = put(tmp_path / "clone/README.md")
    export.symlink_to(readme.parent)
    for step in (2, 4):
        trainlib.export(own[1], step, device="cpu")
    assert export.is_symlink() and (readme.parent / "README.md.kept-1").read_text() == "mine"
    assert generate(name, readme.parent, tmp_path / "out.txt") == 0


@posix
@pytest.mark.parametrize(("name", "umask"), [*((name, 0o022) for name in RECIPES), ("gpt", 0o077)])
def test_the_umask_decides_who_may_read(name, trained, tmp_path, umask):
    data, before = trained(name)[0], os.umask(umask)
    try:
        kind = find_recipe(name)
        fields = small.QUICK | {"data_path": data, "save_dir": tmp_path / "run"}
        with pytest.raises(Stopped):
            kind.train(kind.config_class.from_preset("smoke", **fields), [At(1)])
        trainlib.export(tmp_path / "run", device="cpu")
    finally:
        os.umask(before)
    files = [file for file in tmp_path.glob("run/*/**/*") if file.is_file()]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o666 & ~umask}


@pytest.mark.parametrize("existed", [False, True])
def test_a_folder_that_fails_half_way_changes_nothing(tmp_path, existed):
    if existed:
        with own_folder(tmp_path / "export") as draft:
            put(draft / "part/weights", "old")
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError), own_folder(tmp_path / "export") as draft:
        put(draft / "part/weights", "new")
        raise ZeroDivisionError
    assert contents(tmp_path) == before and (tmp_path / "export").exists() == existed


def test_a_folder_that_is_filled_again_loses_only_its_emptied_subfolders(tmp_path):
    with own_folder(tmp_path) as draft:
        put(draft / "gone/deep/a.txt")
        put(draft / "shared/a.txt")
    put(tmp_path / "shared/mine.txt")
    with own_folder(tmp_path) as draft:
        put(draft / "b.txt")
    names = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert names == {"b.txt", "shared", "shared/mine.txt", MANIFEST}
