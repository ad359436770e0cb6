"""What recipes decide for GPUs, tested with stand-ins for the hardware."""

import pytest
import small
import torch
from cards import T4, base_of, pretend_card

from trainlib.core.config import TrainConfig
from trainlib.core.hardware import Hardware
from trainlib.core.runs import reconcile, write_record
from trainlib.core.state import _whole_copy
from trainlib.recipes import chat
from trainlib.recipes.catalog import find_recipe
from trainlib.recipes.flow import FlowConfig
from trainlib.recipes.tts import TTSConfig


def test_gemma_3_gets_fp32_and_a_notice_on_a_t4(trained, tmp_path, monkeypatch, capsys):
    data, run = trained("chat")
    base_of("gemma3_text", vocab_size=320).config.save_pretrained(tmp_path / "base")
    fields = {"base_model": tmp_path / "base", "from_config": True, "total_steps": 1}
    small.train("chat", tmp_path / "run", data_path=data, **fields)
    gemma, other = (chat.ChatRecipe.load(r, device="cpu") for r in (tmp_path / "run", run))
    pretend_card(monkeypatch, T4)
    assert Hardware.choose(TrainConfig(device="cuda"), other.fp16_problem).precision == "fp16"
    assert Hardware.choose(TrainConfig(device="cuda"), gemma.fp16_problem).precision == "fp32"
    assert "Gemma 3's activations overflow fp16: using fp32" in capsys.readouterr().out


def test_a_base_that_will_be_sharded_stays_off_the_device(trained, monkeypatch):
    loaded = chat.ChatRecipe.load(trained("chat")[1], device="cpu")
    monkeypatch.setattr("trainlib.recipes.tuning.pick_device", lambda name: torch.device("meta"))
    for fsdp, place in ((False, "meta"), (True, "cpu")):
        recipe = chat.ChatRecipe(loaded.config.replace(fsdp=fsdp), loaded.assets)
        for task in (recipe, _whole_copy(recipe)):
            assert {weight.device.type for weight in task.model.parameters()} == {place}


@pytest.mark.parametrize("name", ["flow", "tts", "voice"])
def test_the_whole_copy_has_its_own_model_and_the_same_mapped_data(trained, name):
    recipe = find_recipe(name).load(trained(name)[1], device="cpu")
    recipe.data()
    whole = _whole_copy(recipe)
    assert whole._held_out is recipe._held_out is not None
    assert name != "flow" or (whole.shown is recipe.shown and whole.text is recipe.text)
    assert name != "tts" or whole.synthesizer.model is whole.model
    assert name != "voice" or whole.voice.model is whole.model
    assert not set(map(id, whole.model.parameters())) & set(map(id, recipe.model.parameters()))


@pytest.mark.parametrize(
    ("kind", "given", "stops"),
    [
        (TTSConfig, {}, True),
        (TTSConfig, {"data_path": "clips"}, True),
        (FlowConfig, {"data_path": "pictures"}, True),
        (FlowConfig, {"data_path": "pictures", "base_model": "runs/base"}, False),
        (FlowConfig, {}, False),
    ],
)
def test_gpu_presets_stop_at_their_best_unless_they_are_to_recall(kind, given, stops):
    config = kind.from_preset("gpu", **given)
    assert (config.export_weights == "best") == bool(config.patience) == stops
    assert not stops or config.eval_every * config.patience < config.total_steps


def test_a_stored_gpu_run_keeps_its_length_and_does_not_stop_early(tmp_path):
    now = TTSConfig.from_preset("gpu", save_dir=tmp_path)
    then = {"total_steps": 4000, "patience": None, "eval_every": None, "export_weights": "last"}
    write_record(TTSConfig(**now.to_dict() | then, given=now.given), "")
    assert then.items() <= reconcile(now, tmp_path, resuming=False).to_dict().items()


def test_both_presets_of_scenes_hold_out_the_same_ones():
    cpu, gpu = (FlowConfig.from_preset(name, sample_set="scenes") for name in ("cpu", "gpu"))
    for name in ("scene_things", "sample_pictures", "resolution", "val_share", "split_seed"):
        assert getattr(cpu, name) == getattr(gpu, name)
    assert gpu.total_steps * gpu.batch_size <= cpu.total_steps * cpu.batch_size
