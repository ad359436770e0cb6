"""The photographs of clothes, and their judge."""

import numpy as np
import pytest
import scipy.linalg
import torch

from trainlib.core.errors import UserError
from trainlib.data.files import sample_path
from trainlib.families.flow.clothes import clothes_records, photographs
from trainlib.families.flow.clothes_judge import clothes_scores, frechet_distance
from trainlib.families.flow.pictures import pixels_of
from trainlib.recipes.flow import FlowConfig, FlowRecipe


def test_the_parts_share_no_photograph_and_are_small():
    every = torch.cat([photographs(part) for part in ("train", "tuning", "test")])
    assert len({one.numpy().tobytes() for one in every}) == len(every) == 7600
    assert sum(file.stat().st_size for file in sample_path("clothes").iterdir()) <= 3.5e6


def test_a_run_holds_out_other_combinations_and_never_reads_the_test():
    parts = FlowRecipe.parts(FlowConfig.from_preset("cpu", sample_set="clothes"))
    assert (len(parts.train), len(parts.held)) == (6000, 800)
    sets = [
        {one.text for one in part} for part in (parts.train, parts.held, clothes_records("test"))
    ]
    assert sum(map(len, sets)) == len(set.union(*sets)) == 60
    with pytest.raises(UserError, match="resolution 28"):
        FlowRecipe.parts(FlowConfig.from_preset("cpu", sample_set="clothes", resolution=32))


@pytest.mark.parametrize("seed", range(5))
def test_the_distance_is_that_of_the_matrix_root(seed):
    torch.manual_seed(seed)
    a, b = (torch.randn(200, 6) @ torch.randn(6, 6) + torch.randn(6) for _ in range(2))
    first, second = np.cov(a.T), np.cov(b.T)
    spread = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    wanted = float((a.mean(0) - b.mean(0)).square().sum()) + spread
    assert frechet_distance(a, b) == pytest.approx(wanted, rel=1e-4)


def test_the_judge_tells_real_pictures_from_repeats_and_from_wrong_colours():
    records = clothes_records("test")
    real, other = torch.stack(list(map(pixels_of, records))).chunk(2)
    captions = [one.text for one in records[:400]]
    good = clothes_scores(other, captions, real)
    repeats = clothes_scores(other[:10].repeat(40, 1, 1, 1), captions, real)
    assert min(good["precision"], good["recall"], good["caption_right"]) > 0.8
    assert repeats["recall"] < 0.05 and repeats["frechet_distance"] > 3 * good["frechet_distance"]
    assert clothes_scores(other.roll(1, 1), captions, real)["caption_right"] < 0.25
