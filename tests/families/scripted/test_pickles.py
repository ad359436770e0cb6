"""A .pt2 file may hold a pickle, which is code."""

import json
import os
import pickle
import shutil
import zipfile
from io import BytesIO

import pytest
import torch
from places import STORED_RUNS
from small import generate, train

from trainlib.core.errors import UserError


class Planted:
    """Makes a folder when it is unpickled."""

    def __init__(self, place):
        self.place = str(place)

    def __reduce__(self):
        return os.mkdir, (self.place,)


@pytest.mark.parametrize("where", ["example inputs", "weights", "constants"])
def test_a_pickle_in_a_pt2_runs_only_when_it_is_allowed(tmp_path, monkeypatch, capsys, where):
    shutil.unpack_archive(STORED_RUNS / "learned-v1/scripted.zip", tmp_path)
    export, sign, saved = tmp_path / "run/export", tmp_path / "ran", BytesIO()
    assert generate("scripted", export, tmp_path / "out.txt") == 0
    with zipfile.ZipFile(export / "model.pt2") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    torch.save(Planted(sign), saved)
    root = next(iter(files)).split("/")[0]
    if where == "example inputs":
        files[f"{root}/data/sample_inputs/model.pt"] = saved.getvalue()
    else:
        name = "weight_99" if where == "weights" else "opaque_obj_0"
        entry = {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}
        listing = f"{root}/data/{where}/model_{where}_config.json"
        files[listing] = json.dumps({"config": json.loads(files[listing])["config"] | {"x": entry}})
        planted = saved.getvalue() if where == "weights" else pickle.dumps(Planted(sign))
        files[f"{root}/data/{where}/{name}"] = planted
    with zipfile.ZipFile(export / "model.pt2", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    assert generate("scripted", export, tmp_path / "out.txt") == 2
    assert "TRAINLIB_ALLOW_PICKLE=1" in capsys.readouterr().err and not sign.exists()
    with pytest.raises(UserError, match="holds a pickle"):
        train("scripted", tmp_path / "new", base_model=export)
    if where != "constants":  # which not every torch can load
        monkeypatch.setenv("TRAINLIB_ALLOW_PICKLE", "1")
        generate("scripted", export, tmp_path / "out.txt")
        assert sign.exists()
