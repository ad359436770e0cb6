import json
import sys

import nbformat
import numpy as np
import pytest
import torch
from peft import PeftModel
from places import ROOT
from safetensors.torch import load_file, save_file
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import trainlib
from trainlib.core.checkpoints import load_weights
from trainlib.core.errors import UserError
from trainlib.core.passes import load_batch
from trainlib.core.samplers import Rows
from trainlib.core.task import IGNORE, token_loss
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.chat import tuning
from trainlib.families.chat.causal import continue_prompts, last_logits, load_causal, token_losses
from trainlib.families.chat.tuning import AdaptedLinear
from trainlib.families.gpt.model import GPT, GPTShape
from trainlib.families.gpt.qwen import save_gpt
from trainlib.lessons import Lesson
from trainlib.models.sampling import Chooser, Sampling
from trainlib.recipes.chat import ChatConfig, ChatRecipe
from trainlib.recipes.gpt import GPTConfig

REPLIES = {"Hi": "Hello you", "Who are you": "A bot", "Bye": "See you", "One and one": "Two"}
SIZES = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
CPU = torch.device("cpu")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("dialogue") / "talk.txt"
    path.write_text("".join(f"{question} | {reply}\n" for question, reply in REPLIES.items()))
    return path


def make_base(folder, kind="llama", dtype=torch.float32):
    torch.manual_seed(0)
    tokenizer = train_tokenizer([*REPLIES, *REPLIES.values()], 300)
    own = {"intermediate_size": 128} if kind == "llama" else {}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(
        kind, max_position_embeddings=32, initializer_range=0.1, **SIZES | own | ends
    )
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train(data, folder, **fields):
    settings = {"data_path": data, "val_path": data, "device": "cpu", "progress": False}
    settings |= {"total_steps": 4, "eval_every": 1000, "preview_every": 0, "train_markers": False}
    return trainlib.train("chat", "smoke", save_dir=folder, **settings | fields)


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 15, device=model.device)[None]).logits.float().cpu()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, data, base):
    folder = tmp_path_factory.mktemp("chat") / "run"
    train(data, folder, base_model=base, total_steps=60)
    return folder


def recited(run, folder):
    """Each reply of the data, beside the model's greedy one."""
    trainlib.evaluate(run, out=folder / "out.jsonl")
    rows = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    return [(row["target"], row["prediction"]) for row in rows]


def test_taught_replies_are_generated_and_then_stop(run, tmp_path):
    assert {text: trainlib.generate(run, text, temperature=0) for text in REPLIES} == REPLIES
    assert recited(run, tmp_path) == [(reply, reply) for reply in REPLIES.values()]
    assert trainlib.evaluate(run)["exact_match"] == 1


@pytest.fixture
def edit(monkeypatch):
    """Runs lesson 03's exported cells with one change, which ends with the test."""
    for name, module in list(sys.modules.items()):
        if name.startswith("trainlib."):
            for key in vars(module).keys() & set(tuning.__all__):
                monkeypatch.setattr(module, key, vars(module)[key])
    cells = nbformat.read(ROOT / "nbs/03_dora_chat.ipynb", 4).cells
    sources = [cell.source for cell in cells if "#| export\n" in cell.source]

    def run_cells(old, new):
        assert "".join(sources).count(old) == 1
        lesson = Lesson(names := {"__name__": "__main__"}, None)
        for source in sources:
            exec(source.replace(old, new), names)
            lesson.after_cell(source.replace(old, new))

    return run_cells


def test_an_edit_of_the_lessons_adapter_is_trained_and_exported(edit, data, base, tmp_path):
    edit("self.scale = alpha / rank", "self.scale = 0.0")  # which leaves only the magnitudes
    train(data, tmp_path / "run", base_model=base)
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp.up_proj.weight
        for folder in (base, tmp_path / "run/export")
    )
    assert not torch.allclose(before, after, atol=1e-3)
    torch.testing.assert_close(*(w / w.norm(dim=1, keepdim=True) for w in (before, after)))


def test_an_edit_of_the_lessons_loss_reaches_every_path(edit, run):
    recipe = ChatRecipe.load(run, device="cpu")
    examples = recipe.data()[0]
    batch = load_batch(examples, Rows(np.arange(4), examples.buckets().max()), CPU)
    ids = torch.arange(5, 11)[None]
    packed = {"inputs": ids, "labels": ids, "positions": ids % 5, "weight": torch.ones(1)}

    def losses():
        training = [recipe.loss(batch).total, recipe.loss(packed).total]
        with torch.no_grad():
            return torch.stack([*training, recipe.loss(batch).total])

    before = losses()
    edit("return losses.view_as", "return 2 * losses.view_as")
    assert before.all() and torch.equal(losses(), 2 * before)


def test_an_edit_of_the_lessons_sampler_changes_the_replies(edit, run):
    edit("for _ in range(count):", "for _ in range(1):")
    reply = trainlib.generate(run, "Hi", temperature=0)
    assert reply and "Hello".startswith(reply)


def test_unshifted_labels_have_a_perfect_score_and_are_caught_by_generating(data, base, tmp_path):
    class Unshifted(ChatRecipe):
        def loss(self, batch):
            labels = batch["labels"]
            given = batch["inputs"][:, -labels.size(1) :]
            return super().loss(batch | {"labels": given.where(labels != IGNORE, IGNORE)})

    fields = {"base_model": base, "data_path": data, "val_path": data, "total_steps": 60}
    config = ChatConfig.from_preset("smoke", save_dir=tmp_path / "run", device="cpu", **fields)
    assert Unshifted.train(config)["exact_match"] == 1
    assert all(wanted != written for wanted, written in recited(tmp_path / "run", tmp_path))


def test_the_loading_code_replies(run, capsys):
    exec(ChatRecipe.loading_code, {"folder": str(run / "export")})
    assert "<|user|>Hello<|end|><|assistant|>" in capsys.readouterr().out


def test_pretrained_names_are_what_a_run_would_load():
    def names(preset, **fields):
        return ChatConfig.from_preset(preset, **fields).pretrained_names()

    assert names("cpu") == names("full") == ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    assert names("smoke") == names("gpu", from_config=True) == []
    assert names("cpu", base_model="a/b") == names("cpu", base_model="a/b", from_config=True) != []


def test_a_preview_prompt_stays_text(data, tmp_path):
    prompt = "=$x^$ <b>../a"
    train(data, tmp_path, preview_prompt=prompt, preview_every=4, total_steps=1)
    files = list((tmp_path / "samples").iterdir())
    assert files and all(file.name.startswith("step_") for file in files)
    assert all(file.read_text(encoding="utf-8").startswith(f"{prompt} | ") for file in files)


@pytest.mark.parametrize(("experts", "graphs"), [(1, 2), (4, 4)])
def test_twin_blocks_share_their_compiled_graphs(data, tmp_path, experts, graphs):
    model = GPT(GPTShape(259, 16, 5, 2, 64, 16, experts, min(experts, 2)))
    save_gpt(model, train_tokenizer([""], 259), tmp_path / "base")
    train(data, tmp_path / "run", base_model=tmp_path / "base", total_steps=1)
    recipe, counter = (
        ChatRecipe.load(tmp_path / "run", device="cpu"),
        CompileCounterWithBackend("aot_eager"),
    )
    recipe.set_training(True)
    examples = recipe.data()[0]
    batch = load_batch(examples, Rows(np.arange(4), examples.buckets().max()), CPU)
    eager = recipe.loss(batch).total
    torch.compiler.reset()
    for module in recipe.to_compile():
        module.compile(backend=counter, dynamic=False)
    compiled = recipe.loss(batch).total
    weights = list(recipe.saved_weights().values())
    torch.testing.assert_close(compiled, eager)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (compiled, eager)))
    # The first block has graphs of its own, since its input needs no gradient.
    assert counter.frame_count == graphs


def test_the_export_chats_in_plain_transformers(run):
    tokenizer = AutoTokenizer.from_pretrained(run / "export")
    model = AutoModelForCausalLM.from_pretrained(run / "export")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**inputs, max_new_tokens=20)[0]
    assert tokenizer.decode(written) == "<|user|>Hi<|end|><|assistant|>Hello you<|end|>"


def test_frozen_weights_stay_bit_identical(data, base, tmp_path):
    built = []

    class Kept(ChatRecipe):
        def initialize(self):
            built.append((self.model, {n: w.clone() for n, w in self.model.named_parameters()}))

    fields = {"base_model": base, "data_path": data, "weight_decay": 0.5, "total_steps": 4}
    fields["train_markers"] = False
    Kept.train(ChatConfig.from_preset("smoke", save_dir=tmp_path, device="cpu", **fields))
    [(model, before)] = built
    for name, weight in model.named_parameters():
        assert torch.equal(weight, before[name]) != (".adapter." in name), name


def test_checkpoints_hold_only_adapters_and_a_missing_one_is_an_error(run):
    weights = load_file(run / "checkpoints/step_000060/model.safetensors")
    assert all(".adapter." in name for name in weights)
    name, _ = weights.popitem()

    with pytest.raises(UserError, match=f"missing.*{name}"):
        load_weights(ChatRecipe.load(run, device="cpu").saved_weights(), weights, run)


@pytest.mark.parametrize(("kind", "dora"), [("llama", True), ("llama", False), ("gpt2", True)])
def test_the_merged_model_and_pefts_adapter_equal_the_trained_model(data, tmp_path, kind, dora):
    base, run = make_base(tmp_path / "base", kind), tmp_path / "run"
    train(data, run, base_model=base, dora=dora)
    trained = logits(ChatRecipe.load(run, device="cpu").model)
    original = AutoModelForCausalLM.from_pretrained(base)
    assert not torch.allclose(logits(original), trained, atol=1e-2)
    adapted = PeftModel.from_pretrained(original, str(run / "export/adapter"), torch_device="cpu")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(run / "export")):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=1e-4)


def test_a_gpt_run_is_a_base_and_its_experts_are_tuned(data, gpt_run, tmp_path):
    train(data, tmp_path, base_model=gpt_run)
    before, after = (load_causal(folder, CPU) for folder in (gpt_run, tmp_path))
    changed = {n for n, w in after.named_parameters() if not w.equal(before.get_parameter(n))}
    assert changed == {name for name, _ in after.named_parameters() if "_proj" in name}
    assert "model.layers.0.mlp.experts.gate_up_proj" in changed
    trained = ChatRecipe.load(tmp_path, device="cpu").model
    torch.testing.assert_close(logits(after), logits(trained))
    assert not (tmp_path / "export/adapter").exists()


def test_experts_of_an_odd_width_train(data, tmp_path):
    save_gpt(
        GPT(GPTShape(259, 12, 1, 2, 32, 7, 3, 2)), train_tokenizer([""], 259), tmp_path / "gpt"
    )
    assert train(data, tmp_path / "run", base_model=tmp_path / "gpt")["updates_skipped"] == 0


def check_4bit(data, folder, device, kind, dtype, tolerance, **fields):
    base, run = make_base(folder / "base", kind, dtype), folder / "run"
    train(data, run, base_model=base, load_in_4bit=True, device=device, total_steps=60, **fields)
    model = ChatRecipe.load(run, device=device).model
    layers = [layer for layer in model.modules() if isinstance(layer, AdaptedLinear)]
    assert layers and all(layer.base[0].weight.dtype == torch.uint8 for layer in layers)
    assert "quantization_config" not in json.loads((run / "export/config.json").read_text())
    merged = AutoModelForCausalLM.from_pretrained(run / "export").to(device)
    torch.testing.assert_close(logits(merged), logits(model), atol=tolerance, rtol=0)
    assert trainlib.generate(run, "Hi", temperature=0, device=device) == "Hello you"
    assert (run / "export/adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_4bit_base_trains_merges_and_exports(data, tmp_path, kind):
    targets = ["feed_forward"]  # the attention layers must be unpacked too
    check_4bit(data, tmp_path, "cpu", kind, torch.float32, 1e-3, targets=targets)


@needs_cuda
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_4bit_base_trains_merges_and_exports_on_cuda(data, tmp_path, cuda_graphs):
    check_4bit(data, tmp_path, "cuda", "llama", torch.bfloat16, 0.3, cuda_graphs=cuda_graphs)


@needs_cuda
def test_cuda_graphs_record_and_give_the_same_loss(data, base, tmp_path, capsys):
    fields = {"base_model": base, "device": "cuda", "precision": "fp32", "total_steps": 8}
    plain, replayed = (
        train(data, tmp_path / str(on), cuda_graphs=on, **fields)["val_loss"]
        for on in (False, True)
    )
    assert "cuda_graphs" not in capsys.readouterr().out
    assert replayed == pytest.approx(plain, rel=0.02)


def test_the_recordable_loss_is_the_same_and_never_reads_the_device(run):
    recipe = ChatRecipe.load(run, device="cpu")
    examples = recipe.data()[0]
    rows = Rows(np.arange(4), examples.buckets().max())
    ids = examples.batch(rows)["inputs"]
    torch.testing.assert_close(
        last_logits(recipe.model, ids, 3, True), recipe.model(ids)[0][:, -3:]
    )
    recipe.config, meta = recipe.config.replace(cuda_graphs=True), torch.device("meta")
    recipe.to(meta)
    recipe.loss(load_batch(examples, rows, meta)).total.backward()


def test_writing_with_a_cache_and_padding_equals_writing_without(run):
    model = ChatRecipe.load(run, device="cpu").model
    model.generation_config.eos_token_id = 319
    ids = [5, 6]
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, :300].argmax()))
    greedy = Chooser(Sampling(0), [None, None], 300)
    assert continue_prompts(model, [[5, 6], [7] * 9], 8, greedy)[0] == ids[2:]


def test_sampling_follows_the_seed_and_bad_prompts_are_refused(run):
    first, again, other = (trainlib.generate(run, "Hi", temperature=3, seed=s) for s in (1, 1, 2))
    assert first == again != other
    for prompt, message in ((" ", "Give a prompt"), ("x" * 40, "Shorten it")):
        with pytest.raises(UserError, match=message):
            trainlib.generate(run, prompt)


def test_skipped_rows_reach_the_summary_and_a_list(data, base, tmp_path):
    (tmp_path / "long.txt").write_text(data.read_text() + "x" * 20 + " | y\n")
    (tmp_path / "held.txt").write_text("Hi | Bye\n")
    fields = {"base_model": base, "val_path": tmp_path / "held.txt", "max_seq_len": 16}
    summary = train(tmp_path / "long.txt", tmp_path / "run", **fields)
    assert (summary["examples_used"], summary["examples_skipped"]) == (4, 1)
    assert "long.txt, line 5" in (tmp_path / "run/skipped.txt").read_text()


def test_a_bad_line_is_reported_before_the_base_is_looked_for(tmp_path):
    (tmp_path / "bad.txt").write_text("a | b\nc\n")
    with pytest.raises(UserError, match="line 2"):
        train(tmp_path / "bad.txt", tmp_path / "run", base_model=tmp_path / "absent")


def test_a_changed_or_incomplete_base_is_refused(data, tmp_path):
    base = make_base(tmp_path / "base")
    train(data, tmp_path / "run", base_model=base)
    weights = {name: w.clone() for name, w in load_file(base / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="has changed or gone"):
        trainlib.evaluate(tmp_path / "run")
    with pytest.raises(UserError, match=r"lacks weights, such as model\.norm"):
        train(data, tmp_path / "other", base_model=base)


def test_a_run_keeps_to_the_commit_of_a_hub_base(data, tmp_path, monkeypatch):
    def publish(commit, kind):
        make_base(repository / "snapshots" / commit, kind)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--owner--base"
    publish("a" * 40, "llama")
    summary = train(data, tmp_path / "run", base_model="owner/base")
    publish("b" * 40, "gpt2")
    assert trainlib.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(summary["val_loss"])


def test_a_tokenizer_larger_than_the_model_is_refused(data, tmp_path):
    base = make_base(tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"extra{n}" for n in range(100)])
    tokenizer.save_pretrained(base)
    with pytest.raises(UserError, match="more tokens than embeddings"):
        train(data, tmp_path / "run", base_model=base)


def test_an_encoder_decoder_is_refused(data, tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "t5")
    with pytest.raises(UserError, match="use seq2seq"):
        train(data, tmp_path / "run", base_model=tmp_path / "t5")


def test_from_config_takes_the_shape_of_a_base_but_not_its_weights(data, base, tmp_path):
    train(data, tmp_path, base_model=base, from_config=True, seed=1)
    ours, theirs = (load_causal(folder, CPU).lm_head.weight for folder in (tmp_path, base))
    assert ours.shape == theirs.shape and not ours.equal(theirs)


def test_full_has_the_optimizer_settings_of_gpt():
    chat, gpt = ChatConfig.from_preset("full"), GPTConfig.from_preset("full")
    names = "optimizer lr min_lr_share warmup_steps schedule weight_decay grad_clip beta1 beta2"
    for name in [*names.split(), "batch_size", "accumulate_steps"]:
        assert getattr(chat, name) == getattr(gpt, name), name
    assert (chat.rank, chat.alpha) == (16, 32)
    assert chat.compile and not ChatConfig.from_preset("full", load_in_4bit=True).compile


@pytest.mark.slow
def test_from_config_has_the_size_of_the_default_base(data, tmp_path):
    sizes = []
    for from_config in (True, False):
        config = ChatConfig.from_preset(
            "gpu", data_path=data, from_config=from_config, device="cpu"
        )
        (assets := tmp_path / str(from_config)).mkdir()
        ChatRecipe.prepare(config, ChatRecipe.parts(config), assets)
        sizes.append({n: w.shape for n, w in ChatRecipe(config, assets).model.named_parameters()})
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_packed_batch_has_the_same_loss_and_gradients(tmp_path, kind):
    if kind == "llama":
        model = load_causal(make_base(tmp_path), CPU)
    else:
        sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        shape = AutoConfig.for_model(kind, num_key_value_heads=1, **SIZES | sizes)
        model = AutoModelForCausalLM.from_config(shape)
    ids = torch.tensor(
        [[5, 6, 7, 8, 9, 1, 3, 4], [5, 6, 7, 9, 1, 1, 1, 1], [5, 6, 7, 3, 2, 8, 1, 1]]
    )
    no = IGNORE  # the second row's first target lies inside the opening that all rows share
    labels = torch.tensor([[no, 9, 1, no, 4, 1], [9, 1, no, no, no, no], [no, no, 8, 1, no, no]])
    weight, weights = torch.tensor([1.0, 0.5, 2.0]), list(model.parameters())
    plain = token_loss(last_logits(model, ids, 6), labels, weight)
    packed = token_losses(model, ids, labels).sum(1) @ weight
    torch.testing.assert_close(packed, plain)
    gradients = [torch.autograd.grad(loss, weights) for loss in (packed, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_native_precision_learns_with_a_base_that_packs_and_one_that_cannot(data, tmp_path, kind):
    base = make_base(tmp_path / "base", kind)
    train(data, tmp_path / "run", base_model=base, total_steps=60, precision="native")
    assert {
        text: trainlib.generate(tmp_path / "run", text, temperature=0) for text in REPLIES
    } == REPLIES


@pytest.mark.parametrize("preset", ChatConfig.presets)
def test_each_sample_has_its_own_folder_and_own_data_ignores_the_choice(data, preset):
    usual, commands = (ChatConfig.from_preset(preset, sample_set=s) for s in (None, "commands"))
    assert (usual.sample().name, usual.save_dir) == ("dialogue.txt", f"runs/chat-{preset}")
    assert commands.sample().parent.name == "commands" and commands.save_dir != usual.save_dir
    own = ChatConfig.from_preset(preset, data_path=data, sample_set="commands")
    assert own.replace(sample_set="dialogue") == ChatConfig.from_preset(preset, data_path=data)
    with pytest.raises(UserError, match="'dialogue' or 'commands'"):
        ChatConfig.from_preset(preset, sample_set="command")
