"""The composed scenes, their hold-out and their judge."""

from dataclasses import replace
from itertools import combinations
from random import Random

import pytest
import torch
from picture_data import captions

import trainlib
from trainlib.core.errors import UserError
from trainlib.core.files import fingerprint
from trainlib.families.flow.judge import find_things, judge, scene_scores
from trainlib.families.flow.pictures import pixels_of
from trainlib.families.flow.scenes import BACKGROUNDS, SPARE_THINGS, THINGS, Scene, random_scene
from trainlib.families.flow.text_to_image import TextToImageModel
from trainlib.recipes.flow import FlowConfig, FlowRecipe

OPPOSITE = {"left": "right", "right": "left", "above": "below", "below": "above"}


def scene_sets(**fields):
    settings = {"sample_set": "scenes", "sample_pictures": 2000} | fields
    parts = FlowRecipe.parts(FlowConfig.from_preset("cpu", **settings))
    return parts.train, parts.held


def some_scenes(count=150):
    random = Random(0)
    return random, [random_scene(random, THINGS) for _ in range(count)]


def test_a_caption_says_its_scene_in_every_wording():
    random, scenes = some_scenes(2000)
    for scene in scenes:
        found = Scene.parse(scene.caption(random))
        assert found == scene and list(found.counts) == list(scene.counts)
    scene = Scene({"octopus": 2, "avocado": 1}, "left", "blue")
    wordings = {scene.caption(random) for _ in range(300)}
    assert len(wordings) == 12 and "two octopuses left of an avocado on blue" in wordings
    for caption in ("a nice day", "a frog above"):
        with pytest.raises(UserError, match="is not a scene"):
            Scene.parse(caption)


def test_relations_mean_what_they_say():
    def where(caption, name):
        picture = Scene.parse(caption).picture(Random(0), side=2)
        return divmod(find_things(picture)[0].index(name), 2)

    assert where("a frog left of a dog", "frog")[1] == where("a frog over a dog", "frog")[0] == 0
    assert where("a frog right of a dog", "frog")[1] == where("a frog under a dog", "frog")[0] == 1
    picture = Scene.parse("two frogs above two dogs on blue").picture(Random(0), side=2)
    assert torch.equal(picture[:, :16, :16], picture[:, :16, 16:])  # the top row is one kind
    with pytest.raises(UserError, match="do not fit"):
        Scene.parse("three frogs above a dog").picture(Random(0), side=2)


def test_held_out_scenes_are_new_combinations_of_known_things():
    def met(caption):
        counts = Scene.parse(caption).counts
        return {*combinations(sorted(counts), 2), *(name for name in counts if counts[name] == 3)}

    train, held = scene_sets()
    seen = set().union(*map(met, captions(train)))
    assert len(held) == 500 and all(met(caption) - seen for caption in captions(held))
    for part in (train, held):
        assert {n for text in captions(part) for n in Scene.parse(text).counts} == set(THINGS[:40])
        pictures = [pixels_of(part[index]) for index in range(100)]
        assert scene_scores(pictures, captions(part)[:100])["all"] == 1
    assert captions(scene_sets(split_seed=1)[1]) != captions(held)


def test_stored_runs_will_find_the_same_scenes():
    train, held = scene_sets(sample_pictures=100, val_share=0.1)
    assert fingerprint((), [one.target["scene"] for one in train]) == "15e884d53a41e2819af86f57"
    assert captions(held)[0] == "a frog above one guitar on yellow"


def test_the_judge_finds_every_thing_on_every_background_even_under_noise():
    random = torch.Generator().manual_seed(0)
    for name in THINGS + SPARE_THINGS:
        for colour in BACKGROUNDS:
            picture = Scene({name: 3}, None, colour).picture(Random(0), side=2)
            noisy = (picture + 5 * torch.randn(picture.shape, generator=random)).clamp(0, 255)
            assert judge(noisy, f"three {name} on {colour}")["all"], (name, colour)


@pytest.mark.parametrize("clause", ["things", "count", "relation", "background"])
def test_the_judge_fails_a_scene_with_one_clause_wrong(clause):
    random, scenes = some_scenes()
    tried = 0
    for scene in scenes:
        (first, count), *others = scene.counts.items()
        stranger = random.choice([name for name in THINGS if name not in scene.counts])
        colour = random.choice([name for name in BACKGROUNDS if name != scene.background])
        changes = {
            "things": {"counts": {stranger: count, **dict(others)}},
            "count": {"counts": scene.counts | {first: count - 1 or 2}},
            "relation": {"relation": OPPOSITE.get(scene.relation)},
            "background": {"background": colour},
        }
        verdict = judge(replace(scene, **changes[clause]).picture(random), scene.caption(random))
        if clause in verdict:
            tried, wrong = tried + 1, {name for name, right in verdict.items() if not right}
            assert wrong >= {clause, "all"} if clause == "things" else wrong == {clause, "all"}
    assert tried > 50


def test_the_judge_fails_blots_ghosts_and_extras():
    scene = Scene({"frog": 1}, None, "blue")
    picture = scene.picture(Random(0)).float()
    plain = torch.tensor(BACKGROUNDS["blue"]).view(3, 1, 1).float()
    blot = (
        torch.nn.functional.avg_pool2d(picture, 16)
        .repeat_interleave(16, 1)
        .repeat_interleave(16, 2)
    )
    ghost = picture + 0.4 * (picture.roll(16, 2) - plain)
    extra = Scene({"frog": 1, "dog": 1}, None, "blue").picture(Random(0))
    assert judge(picture, "a frog")["all"]
    for wrong in (blot, ghost, extra, plain.expand(3, 48, 48), 255 * torch.rand(3, 48, 48)):
        assert not judge(wrong, "a frog")["all"]
    with pytest.raises(UserError, match="square"):
        judge(picture[:, :32], "a frog")


def test_scenes_have_a_folder_of_their_own_and_emoji_stay_the_default():
    emoji, scenes = (FlowConfig.from_preset("cpu", sample_set=name) for name in (None, "scenes"))
    assert (emoji.sample_set, emoji.save_dir) == ("emoji", "runs/flow-cpu")
    assert scenes.save_dir == "runs/flow-scenes-cpu"
    own = FlowConfig.from_preset("cpu", sample_set="scenes", data_path="pictures")
    assert (own.resolution, own.save_dir) == (emoji.resolution, emoji.save_dir)
    with pytest.raises(UserError, match="multiple of 16"):
        scene_sets(resolution=40)


def test_a_run_on_scenes_is_judged_by_clause(tmp_path, monkeypatch):
    fields = {"sample_set": "scenes", "total_steps": 2, "judged_pictures": 12, "progress": False}
    summary = trainlib.train("flow", "smoke", save_dir=tmp_path / "run", **fields)
    assert summary["all_right"] == summary["things_right"] == 0

    def generate(self, asked, size, settings):
        return [Scene.parse(caption).picture(Random(0), size[0] // 16) for caption in asked]

    monkeypatch.setattr(TextToImageModel, "generate", generate)
    measures = trainlib.evaluate(tmp_path / "run")
    for clause in ("all", "things", "count", "relation", "background"):
        assert measures[f"{clause}_right"] == 1
    assert 0 < measures["relation_right_examples"] < 12
    with pytest.raises(UserError, match="flip would make"):
        trainlib.train("flow", "smoke", save_dir=tmp_path / "flipped", flip=True, **fields)
