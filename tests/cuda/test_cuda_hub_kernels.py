"""No code comes from the Hub, where transformers would download kernels for a GPU."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import small
import torch
from places import SUPPORT
from transformers import DistilBertConfig, DistilBertForSequenceClassification

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("first", ["trainlib", "transformers"])
def test_no_kernel_is_asked_for_whichever_is_imported_first(trained, tmp_path, first):
    pytest.importorskip("kernels")
    sizes = DistilBertConfig(vocab_size=16, dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    DistilBertForSequenceClassification(sizes).save_pretrained(tmp_path / "distilbert")
    shutil.copytree(trained("chat")[1] / "export", tmp_path / "base")
    small.rows("chat", tmp_path / "talk.txt")
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    environment.pop("USE_HUB_KERNELS", None)
    command = [sys.executable, SUPPORT / "kernels_worker.py", tmp_path, first]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == []


@pytest.mark.parametrize("from_config", [False, True])
def test_a_base_cannot_name_a_kernel_in_its_config(trained, tmp_path, monkeypatch, from_config):
    def mock_download(repository, **options):
        pytest.fail(f"{repository} would be downloaded")

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", mock_download)
    data, run = trained("chat")
    base = shutil.copytree(run / "export", tmp_path / "base")
    (base / "trainlib-files.json").unlink()
    config = json.loads((base / "config.json").read_text())
    config["attn_implementation"] = "kernels-community/flash-attn2"
    (base / "config.json").write_text(json.dumps(config))
    fields = {"data_path": data, "base_model": base, "from_config": from_config, "total_steps": 1}
    assert small.train("chat", tmp_path / "run", device="cuda", **fields)["step"] == 1
