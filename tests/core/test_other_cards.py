"""Decisions for several GPUs and for other cards, tested with stand-ins for the hardware."""

import platform
import re
import shutil
import subprocess
import sys
import time
from itertools import product
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import small
import torch
from places import ROOT, SUPPORT
from toy import TORCHRUN, At, Overfitting, Tagger, examples, flat, train

from trainlib.core import hardware, hardware as failures, state, trainer
from trainlib.core.checkpoints import Checkpoints
from trainlib.core.config import TrainConfig
from trainlib.core.errors import UserError
from trainlib.core.hardware import Hardware
from trainlib.core.passes import Objective, Passes, fit_to_memory
from trainlib.core.reporting import Reporter
from trainlib.core.runs import reconcile, write_record
from trainlib.core.state import _whole_copy
from trainlib.families.chat import causal
from trainlib.families.chat._stacked import suit_experts
from trainlib.families.chat.dora import AdapterSettings, add_adapters
from trainlib.models import experts
from trainlib.recipes import chat
from trainlib.recipes.catalog import find_recipe
from trainlib.recipes.flow import FlowConfig
from trainlib.recipes.tts import TTSConfig

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
T4, A100, RTX_4090, H100, B200, RTX_5090 = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)


@pytest.fixture
def card(monkeypatch):
    """Makes torch describe a card of some capability. No tensor can be put on it."""

    def pretend(capability):
        about = SimpleNamespace(major=capability[0], total_memory=16e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: about)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda name: None)
        alone = SimpleNamespace(process_index=0, num_processes=1)
        monkeypatch.setattr(hardware, "_accelerator", lambda device: alone)

    return pretend


# Experts


@pytest.mark.skipif(sys.platform != "linux", reason="the grouped kernel is built for Linux")
@pytest.mark.parametrize("capability", [T4, A100, RTX_4090, H100, B200, RTX_5090])
def test_the_grouped_product_is_used_only_where_it_has_a_kernel(card, capability):
    card(capability)
    many, few, has_it = torch.empty(8, 16, 8), torch.empty(4, 16, 8), capability in (H100, B200)
    routes = [experts._route(CUDA, torch.bfloat16, down, 2) for down in (many, few)]
    others = [experts._in_blocks, experts._all_then_pick]
    assert routes == ([experts._grouped] * 2 if has_it else others)
    assert experts._route(CUDA, torch.float16, many, 2) is experts._in_blocks
    assert experts._route(CPU, torch.float32, many, 2) is experts._grouped


@pytest.mark.parametrize(
    ("tokens", "routing"), list(product([1, 5, 33], ["random", "one", "edge"]))
)
def test_blocks_give_the_plain_outputs_and_gradients_however_tokens_are_routed(tokens, routing):
    torch.manual_seed(0)
    layer = experts.MixtureOfExperts(12, 6, 8, 2).double()
    x = torch.randn(tokens, 12, dtype=torch.float64, requires_grad=True)
    chosen = torch.rand(tokens, 8).topk(2).indices
    if routing != "random":
        chosen[:] = torch.tensor([7, 2])
    if routing == "edge":  # the other experts each begin a block for a single token
        chosen[:6, 1] = torch.arange(6)[:tokens]
    inputs, found = (x, layer.gate_up, layer.down), []
    for run in (experts._in_blocks, experts._all_then_pick):
        out = run(x, chosen, *inputs[1:])
        found.append([out, *torch.autograd.grad(1e6 * out.square().sum(), inputs)])
    torch.testing.assert_close(*found, atol=1e-12, rtol=1e-9)


def test_blocks_ask_for_no_value_and_keep_far_less_than_running_every_expert():
    """A tensor on the meta device has no values, so any wait for one would fail."""
    layer = experts.MixtureOfExperts(64, 128, 32, 2).to("meta")
    x, chosen = torch.empty(4096, 64, device="meta"), torch.zeros(4096, 2).long().to("meta")

    def kept_by(run):
        sizes = []

        def note(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = run(x, chosen, layer.gate_up, layer.down)
        out.sum().backward()
        return sum(sizes)

    assert 6 * kept_by(experts._in_blocks) < kept_by(experts._all_then_pick)
    blocks = experts._blocks_for(chosen, 32)
    assert len(blocks.owners) * blocks.size < 2 * chosen.numel()


def test_blocks_compile_into_one_graph():
    layer, x = experts.MixtureOfExperts(16, 8, 8, 2), torch.randn(9, 16)
    given = x, torch.rand(9, 8).topk(2).indices, layer.gate_up, layer.down
    compiled = torch.compile(experts._in_blocks, backend="aot_eager", fullgraph=True)
    found = [
        torch.autograd.grad(run(*given).sum(), given[2:]) for run in (compiled, experts._grouped)
    ]
    torch.testing.assert_close(*found)


def base_of(kind, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | more))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen3_moe", {"num_experts": 6, "moe_intermediate_size": 12}),
        ("mixtral", {"num_local_experts": 6}),
        ("gpt_oss", {"num_local_experts": 6}),  # transposed, with biases and a gate of its own
    ],
)
def test_a_bases_experts_train_alike_in_blocks_and_its_export_does_not_name_them(
    card, tmp_path, monkeypatch, kind, sizes
):
    card(A100)
    model, ids = base_of(kind, num_experts_per_tok=2, **sizes), torch.randint(64, (2, 7))
    for name, weight in model.named_parameters():
        if ".experts." in name:
            torch.nn.init.normal_(weight, std=0.3)

    def results():
        loss = model(ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])

    model.set_experts_implementation("eager")
    plain = results()
    suit_experts(model, CUDA)
    assert model.config._experts_implementation == "trainlib_blocks"
    monkeypatch.delattr(torch.nn.functional, "grouped_mm")
    torch.testing.assert_close(results(), plain)

    add_adapters(model, AdapterSettings(rank=2), ["experts"])
    torch.testing.assert_close(results()[0], plain[0])
    causal.save_merged(model, tmp_path)
    assert "trainlib_blocks" not in (tmp_path / "config.json").read_text()

    layer = model.model.layers[0].mlp.experts.to("meta")
    chosen = torch.zeros(5, 2, dtype=torch.long, device="meta")
    layer(torch.empty(5, 16, device="meta"), chosen, chosen.float()).sum().backward()


@pytest.mark.skipif(sys.platform != "linux", reason="the grouped kernel is built for Linux")
def test_a_base_in_bf16_keeps_the_grouped_kernel_on_an_h100(card):
    card(H100)
    model = base_of("mixtral").bfloat16()
    before = model.config._experts_implementation
    suit_experts(model, CUDA)
    assert model.config._experts_implementation == before
    suit_experts(model.float(), CUDA)
    assert model.config._experts_implementation == "trainlib_blocks"


# Precision, memory and the choice of a card


def test_gemma_3_gets_fp32_and_a_notice_on_a_t4(trained, tmp_path, card, capsys):
    data, run = trained("chat")
    base_of("gemma3_text", vocab_size=320).config.save_pretrained(tmp_path / "base")
    fields = {"base_model": tmp_path / "base", "from_config": True, "total_steps": 1}
    small.train("chat", tmp_path / "run", data_path=data, **fields)
    gemma, other = (chat.ChatRecipe.load(r, device="cpu") for r in (tmp_path / "run", run))
    card(T4)
    assert Hardware.choose(TrainConfig(device="cuda"), other.fp16_problem).precision == "fp16"
    assert Hardware.choose(TrainConfig(device="cuda"), gemma.fp16_problem).precision == "fp32"
    assert "Gemma 3's activations overflow fp16: using fp32" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("system", "release", "own", "caps"),
    [
        ("Windows", "11", 1.0, [0.675]),
        ("Linux", "5.15.167.4-microsoft-standard-WSL2", 1.0, [0.675]),
        ("Windows", "11", 0.5, [0.5]),
        ("Linux", "6.8.0-generic", 1.0, []),
    ],
)
def test_memory_is_capped_where_the_driver_would_spill(
    card, monkeypatch, system, release, own, caps
):
    card(RTX_4090)
    found = []
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10e9, 16e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2e9)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: own)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda x, _: found.append(x))
    hardware._stay_on_the_card.cache_clear()
    for _ in range(2):
        Hardware.choose(TrainConfig(device="cuda"))
    hardware._stay_on_the_card.cache_clear()
    assert found == pytest.approx(caps)


def test_a_card_that_is_not_the_ranks_own_is_refused(card, monkeypatch):
    card(A100)
    assert Hardware.join("cuda:1").device.index == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(UserError, match=r"has cuda:0\. Use device cuda.*CUDA_VISIBLE_DEVICES"):
        Hardware.join("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert Hardware.join("cuda").device.index == Hardware.join("cuda:1").device.index == 1


def test_the_slurm_job_asks_for_one_node():
    page = (ROOT / "docs/servers.md").read_text("utf-8")
    assert "--standalone" in page and re.search(r"(?m)^#SBATCH .*--nodes=1\b", page)


def test_the_cache_is_emptied_between_every_trial_and_the_next_word_among_ranks(monkeypatch):
    events = []

    def noting(name):
        return lambda value=None: events.append(name) or value

    class Noted(Tagger):
        def loss(self, batch):
            events.append("trial")
            return super().loss(batch)

    ranks = SimpleNamespace(gather=noting("gather"), prepare_model=noting("ddp"))
    ranks.wait_for_everyone, ranks.ddp_handler = noting("wait"), SimpleNamespace()
    monkeypatch.setattr(torch.cuda, "empty_cache", noting("empty"))
    task, config = Noted(), TrainConfig(batch_size=16)
    fit_to_memory(Passes(Objective(task), examples(), Hardware(ranks, CPU, ranks=2), config), task)
    assert events == ["wait", "trial", "empty", "gather", "trial", "empty", "ddp"]


# Sharding


def test_a_base_that_will_be_sharded_stays_off_the_device(trained, monkeypatch):
    loaded = chat.ChatRecipe.load(trained("chat")[1], device="cpu")
    monkeypatch.setattr(chat, "pick_device", lambda name: torch.device("meta"))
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


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("starts gloo ranks on loopback")
    root, worker = tmp_path_factory.mktemp("ranks"), SUPPORT / "cards_worker.py"
    done = subprocess.run([*TORCHRUN, worker, root], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return root


def test_ranks_close_their_group_at_the_end(two):
    assert [(two / f"connected{rank}.txt").read_text() for rank in (0, 1)] == ["False"] * 2


def test_sharded_ranks_save_together_by_the_first_ones_clock(two):
    assert (two / "seen.txt").read_text() == "[[], [], [], [3], [3], [3], [3], [3]]"


@pytest.mark.parametrize("name", ["chat", "flow", "tts"])
def test_a_sharded_recipe_previews_and_exports(two, name):
    assert list((two / name / "samples").glob("step_000002*"))
    assert (two / name / "export/trainlib.json").exists()


# A failure, and checkpoints by the clock


@pytest.mark.parametrize("ending", ["well", "failed", "crashed"])
def test_a_group_is_not_closed_when_a_rank_may_be_stuck_in_it(monkeypatch, ending):
    closed, two_ranks = [], SimpleNamespace(rank=0, ranks=2)
    board = SimpleNamespace(watch=id, meet=list, post=id, message="")
    monkeypatch.setattr(failures, "_Board", lambda hardware: board)
    monkeypatch.setattr(failures.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(failures.dist, "destroy_process_group", lambda: closed.append(True))
    monkeypatch.delattr(sys, "last_value", raising=False)
    with failures.failing_together(two_ranks):
        pass
    if ending == "failed":
        with pytest.raises(UserError), failures.failing_together(two_ranks):
            raise UserError("a bad batch")
    if ending == "crashed":
        monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    failures._disconnect()
    assert bool(closed) == (ending == "well")


def test_a_failure_in_the_read_saves_the_update_before_exactly(tmp_path, monkeypatch):
    def with_statistics():
        task = Tagger()
        task.model[1].append(torch.nn.BatchNorm1d(6))
        return task

    def broken(sums, hardware):
        raise RuntimeError("connection closed")

    whole = train(tmp_path / "a", with_statistics())
    cut = At(3, lambda: monkeypatch.setattr(trainer, "read", broken))
    with pytest.raises(RuntimeError, match="connection closed"):
        train(tmp_path / "b", with_statistics(), [cut])
    monkeypatch.undo()
    assert Checkpoints(tmp_path / "b").steps() == [3]
    resumed = train(tmp_path / "b", with_statistics())
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


class Slow(Reporter):
    """Makes each update seem to take 11 minutes, and notes the checkpoints that it finds."""

    def __init__(self, run, monkeypatch):
        self.checkpoints, self.now, self.seen = Checkpoints(run), 0, []
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=time.perf_counter)
        monkeypatch.setattr(state, "time", clock)

    def update(self, row, pace):
        self.now += 660
        self.seen.append(self.checkpoints.steps())


@pytest.mark.parametrize(
    "settings",
    [
        {"keep_last": 1},
        {"keep_last": 0, "save_every": 7},
        {"export_weights": "best"},
        {"fused_backward": True, "grad_clip": 0},
    ],
)
def test_the_clock_saves_and_leaves_the_finished_run_as_it_would_be(
    tmp_path, monkeypatch, settings
):
    settings, runs = settings | {"total_steps": 12, "eval_every": 4}, {}
    for name, minutes in {"off": {"save_minutes": 0}, "on": {}}.items():
        slow = Slow(tmp_path / name, monkeypatch)
        runs[name] = train(tmp_path / name, Overfitting(4), [slow], **settings | minutes), slow.seen
    (off, seen_off), (on, seen_on) = runs.values()
    lost = [[n - max(steps, default=0) for n, steps in enumerate(s)] for s in (seen_off, seen_on)]
    assert max(lost[1]) <= 3 < max(lost[0])
    assert torch.equal(flat(on), flat(off))
    assert Checkpoints(tmp_path / "on").steps() == Checkpoints(tmp_path / "off").steps()


def test_a_run_that_is_killed_continues_exactly_from_the_clocks_checkpoint(tmp_path, monkeypatch):
    snapshot = At(7, lambda: shutil.copytree(tmp_path / "a", tmp_path / "b"))
    settings = {"ema_decay": 0.9, "eval_every": 8}  # an earlier evaluation would save too
    whole = train(
        tmp_path / "a", Tagger(0.1), [Slow(tmp_path / "a", monkeypatch), snapshot], **settings
    )
    assert Checkpoints(tmp_path / "b").steps() == [4]
    assert torch.equal(flat(train(tmp_path / "b", Tagger(0.1), **settings)), flat(whole))
    for log in ("train_log.csv", "eval_log.csv"):
        assert (tmp_path / "b" / log).read_bytes() == (tmp_path / "a" / log).read_bytes()


# Presets, and lesson 08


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


def test_lesson_07_judges_the_gpu_preset_on_scenes_that_it_holds_out():
    cpu, gpu = (FlowConfig.from_preset(name, sample_set="scenes") for name in ("cpu", "gpu"))
    for name in ("scene_things", "sample_pictures", "resolution", "val_share", "split_seed"):
        assert getattr(cpu, name) == getattr(gpu, name)
    assert gpu.total_steps * gpu.batch_size <= cpu.total_steps * cpu.batch_size


def test_lesson_08_passes_rounding_and_trips_on_skipped_work(tmp_path, monkeypatch):
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    cells = {cell.id: cell.source for cell in nbformat.read(ROOT / "nbs/08_speed.ipynb", 4).cells}
    names = {
        "lesson": SimpleNamespace(given={"preset": "smoke", "device": "cpu"}, scratch=tmp_path)
    }
    exec(cells["6ed80592"].partition("lesson = ")[0], names)
    exec(cells["a31e744f"], names)
    names["modern"] = True  # so the bf16 step runs, on the CPU
    for cell in ("285d2ae7", "06f87662", "d509a732", "25771c95", "9c75283f", "632c09ec"):
        exec(cells[cell], names)
    for cell in ("21708ce4", "81c0e27e", "9f57fdc6", "7d5b9b42", "same-losses"):
        exec(cells[cell], names)
    fused = names["ladder"]["fused optimizer"]
    assert names["error"](fused["gradient"]) > 1e-4
    fused["losses"] += [np.inf]  # however far the curves part late in a run
    exec(cells["draw-losses"], names)

    class Careless(names["Fused"]):
        def backward(self, piece):
            return super().backward({name: tensor[1:] for name, tensor in piece.items()})

    names["measure"]("careless", Careless)
    for cell in ("same-losses", "draw-losses"):
        with pytest.raises(AssertionError):
            exec(cells[cell], names)
    names["plt"].close("all")
