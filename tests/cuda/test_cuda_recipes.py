"""Every recipe and `fit` on CUDA: on a GPU, or on the stand-in of test_second_device.py."""

import shutil

import pytest
import small
import torch
from places import ROOT
from torch import nn
from toy import At

import trainlib
from trainlib.core.errors import Stopped
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log
from trainlib.recipes.catalog import find_recipe, recipe_names

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
NBS = ROOT / "nbs"
ON_CUDA = small.QUICK | {"device": "cuda", "progress": False, "preview_every": 4}
LESSONS = [  # 09 uses CUDA only if there are two cards
    pytest.param(file.stem, marks=[pytest.mark.real_gpu] * (file.stem[:2] == "09"))
    for file in sorted(NBS.glob("[0-9]*.ipynb"))
]


def reward_for(name):
    return {"reward": small.VARIETY} if name == "grpo" else {}


@pytest.fixture(scope="module", params=recipe_names())
def name(request):
    return request.param


@pytest.fixture(scope="module")
def data(name, tmp_path_factory):
    return small.data_for(name, tmp_path_factory.mktemp(name))


@pytest.fixture(scope="module")
def run(name, data):
    """Stopped half-way on CUDA, and continued there. A copy of the first half lies beside it."""
    folder, kind = data.with_name("run"), find_recipe(name)
    given = {"data_path": data, "save_dir": folder} | ON_CUDA | reward_for(name)
    config = kind.config_class.from_preset("smoke", **given)
    with pytest.raises(Stopped):
        kind.train(config, [At(2)])
    shutil.copytree(folder, folder.with_name("half"))
    kind.train(config)
    return folder


def test_a_run_trains_continues_and_previews(name, run):
    log = read_log(run / "train_log.csv")
    assert log["step"] == [1, 2, 3, 4] and torch.tensor(log["batch_loss"]).isfinite().all()
    assert any(run.glob("samples/step_000004*"))
    assert next(find_recipe(name).load(run).model.parameters()).is_cuda


def test_it_evaluates_alike_on_cuda_and_on_a_cpu(name, run):
    expected = read_json(run / "summary.json")["val_loss"]
    for device, tolerance in {"cuda": 1e-3, "cpu": 0.03}.items():
        found = trainlib.evaluate(run, device=device, **reward_for(name))
        assert found["val_loss"] == pytest.approx(expected, rel=tolerance)


def test_a_cpu_continues_it(name, data, run):
    summary = small.train(name, run.with_name("half"), data_path=data)
    assert summary["step"] == 4


def test_it_exports_and_generates(name, run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(run / "export")
    trainlib.export(run, checkpoint=2, device="cuda")
    out = small.out_for(name, tmp_path)
    brief = {"tts": {"max_frames": 4}, "voice": {}, "flow": {}}.get(name, {"max_new_tokens": 4})
    trainlib.generate(run, "one", out=str(out), seed=0, device="cuda", **brief)
    assert out.stat().st_size > 0


def test_fit_learns_on_cuda_what_it_learns_on_a_cpu(tmp_path):
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    pairs = list(zip(inputs, (inputs[:, 0] > 0).long(), strict=True))

    def fitted(device, reporters=()):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        task = trainlib.Supervised(model, nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0])))
        settings = {"total_steps": 12, "batch_size": 16, "lr": 0.02, "precision": "fp32"}
        config = trainlib.TrainConfig(save_dir=tmp_path / device, device=device, **settings)
        return trainlib.fit(task, config, pairs[:48], pairs[48:], reporters)["val_loss"]

    with pytest.raises(Stopped):
        fitted("cuda", [At(5)])
    assert fitted("cuda") == pytest.approx(fitted("cpu"), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_runs_on_cuda(tmp_path, lesson):
    import papermill

    device = None if lesson == "09_scaling_out" else "cuda"  # it takes CUDA if there are two cards
    settings = {"preset": "smoke", "device": device}
    ran = papermill.execute_notebook(
        NBS / f"{lesson}.ipynb", tmp_path / "out.ipynb", settings, progress_bar=False, cwd=tmp_path
    )
    assert {cell.metadata.papermill.status for cell in ran.cells} == {"completed"}
