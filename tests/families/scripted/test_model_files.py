"""Opening, moving, saving and inspecting a model file."""

import zipfile

import pytest
import torch
from saved_models import (
    FORMATS,
    IDS,
    Recurrent,
    Through,
    Tied,
    fixed_length,
    gpt,
    inspected,
    traced,
)

from trainlib.core.errors import UserError
from trainlib.families.scripted.model_files import (
    ModelFile,
    save_with_code,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def test_an_exported_program_moves_with_its_constants_and_ties(tmp_path):
    model = ModelFile(save_with_code(Tied(), tmp_path / "tied", "exported"))
    moved = model.on(torch.device("meta"))
    assert moved(IDS.to("meta")).is_meta
    assert moved.inner.head.weight is moved.inner.tokens.weight


@pytest.mark.parametrize("file_format", ["scripted", "exported"])
def test_extra_files_and_dtypes_survive(file_format, tmp_path):
    source, file, note = gpt().bfloat16().eval(), tmp_path / "theirs.pt2", {"note.txt": "hello"}
    if file_format == "scripted":
        torch.jit.script(source).save(file, _extra_files=note)
    else:
        torch.export.save(torch.export.export(source, (IDS,)), file, extra_files=note)
    model = ModelFile(file)
    assert model(IDS).dtype == torch.float32
    model.save(tmp_path / "tuned")
    assert set(ModelFile(tmp_path / "tuned").stored_dtypes) == {"bfloat16"}
    with zipfile.ZipFile(tmp_path / "tuned") as archive:
        notes = [archive.read(name) for name in archive.namelist() if name.endswith("note.txt")]
    assert notes == [b"hello"]


def test_weights_that_are_only_locked_still_train(tmp_path):
    found = inspected(traced(gpt().requires_grad_(False), tmp_path))
    count = sum(weight.numel() for weight in gpt().parameters())
    assert found.report["parameters"] == f"{count:,}; {count:,} get a gradient"


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (fixed_length, {"length": 32}, "length of 16 baked in.*Set max_seq_len to 16"),
        (fixed_length, {"length": 8}, "length of 16 baked in"),
        (lambda: Through(lambda x: x.view(len(x), -1, 320)), {}, "batch size of 2 baked in"),
        (gpt, {"length": 41}, "at most 40 tokens"),
        (gpt, {"length": 256}, "at most 40 tokens"),
        (gpt, {"tokens": 50_257}, "50,257 tokens.*vocabulary of 320.*tokenizer_path"),
        (lambda: Through(lambda x: x[:, -1]), {}, "not logits.*first in a tuple"),
        (lambda: Through(lambda x: (x.mean(), x)), {}, "not logits"),
        (lambda: Through(torch.detach), {}, "backward pass.*detach"),
        (lambda: Through(lambda x: x / 0), {}, "not finite"),
    ],
)
def test_a_traced_fault_is_named(make, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        inspected(traced(make(), tmp_path), **options)


def test_an_embedding_smaller_than_the_head_is_named(tmp_path):
    with pytest.raises(UserError, match="vocabulary of 300"):
        inspected(save_with_code(Recurrent(inputs=300), tmp_path / "lstm", "scripted"))


def test_fixed_sizes_of_an_exported_program_are_named(tmp_path):
    torch.export.save(torch.export.export(gpt(), (IDS[:, :13],)), tmp_path / "rigid.pt2")
    with pytest.raises(UserError, match=r"batch size of 2 and a length of 13.*dynamic_shapes"):
        inspected(tmp_path / "rigid.pt2")


@pytest.mark.parametrize("file_format", FORMATS)
def test_our_own_files_take_every_length(file_format, tmp_path):
    found = inspected(save_with_code(gpt(0.5), tmp_path / "ours", file_format), length=40)
    assert found.takes_shorter and "baked in: none" in str(found) and not found.doubts


def test_a_device_in_the_code_is_named_without_a_gpu(tmp_path):
    class OnCuda(Tied):
        def forward(self, ids):
            return self.head(self.tokens(ids) + torch.ones(16, device=torch.device("cuda:0")))

    file = save_with_code(OnCuda(), tmp_path / "theirs", "scripted")
    with pytest.raises(UserError, match=r"device cuda:0 baked.*cannot run on cpu.*Use device"):
        inspected(file)


def test_running_out_of_memory_in_torchscript_keeps_its_type(tmp_path):
    class Greedy(Tied):
        def forward(self, ids):
            return self.head(self.tokens(ids)) + torch.empty(ids.size(0) << 55).sum()

    with pytest.raises(torch.OutOfMemoryError):
        ModelFile(save_with_code(Greedy(), tmp_path / "greedy", "scripted"))(IDS)
