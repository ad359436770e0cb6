"""The logs, the progress bar and the live plot."""

import pytest
import toy
from IPython import display

from trainlib.core.config import TrainConfig
from trainlib.core.reporting import CsvLogs, LivePlot, Pace, Progress, RunInfo, read_log


def write(folder, done, steps, **columns):
    logs = CsvLogs()
    logs.start(RunInfo(TrainConfig(save_dir=folder), done, 9, 3, "examples"))
    for step in steps:
        logs.update({"step": step, **columns}, Pace(0, 0))
    logs.close()
    return (folder / "train_log.csv").read_text()


def test_a_log_is_cut_back_to_the_checkpoint_and_keeps_its_columns(tmp_path):
    write(tmp_path, 0, [1, 2, 3], a=0.1, b=2)
    with (tmp_path / "train_log.csv").open("a") as log:
        log.write("4,0.\0\0")
    assert write(tmp_path, 2, [3], b=3, new=4) == "step,a,b,new\n1,0.1,2,\n2,0.1,2,\n3,,3,4\n"
    assert read_log(tmp_path / "train_log.csv")["b"] == [2, 2, 3]
    assert write(tmp_path, 0, [1], new=4) == "step,new\n1,4\n"


class Output(list):
    """Stands for an output of a notebook, and keeps all that it was to show."""

    def update(self, content, raw=False):
        self.append(content)

    def __bool__(self):
        return True


@pytest.fixture
def outputs(monkeypatch):
    made = []

    def show(content, display_id=None):
        made.append(Output([content]))
        return made[-1]

    monkeypatch.setattr(display, "display", show)
    monkeypatch.setattr(f"{Progress.__module__}.in_notebook", lambda: True)
    return made


def test_in_a_notebook_the_bar_and_the_plot_each_keep_to_one_output(tmp_path, outputs):
    toy.train(tmp_path, reporters=[Progress(), LivePlot()])
    bar, plot = outputs
    assert "8/8" in bar[-1]["text/plain"] and "examples/s" in bar[-1]["text/plain"]
    assert plot[-1].data.startswith(b"\x89PNG") and plot[-1].data != plot[-2].data
