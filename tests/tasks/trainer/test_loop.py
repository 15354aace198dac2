import pytest

from grukit import nn, tasks
from grukit.tasks.builtin.music import Music


@pytest.mark.parametrize("count", [1, 2])
def test_batch_statistics_are_shared_only_by_the_model_that_several_processes_train(count, scales, monkeypatch):
    build = Music.build

    def build_without_sharing(task):
        model = build(task)
        model.recurrent.share_statistics = False
        return model

    monkeypatch.setattr(Music, "build", build_without_sharing)
    task, processes = Music(tasks.Settings("music", scales, cell="ligru", hidden=16)), tasks.Processes("cpu")
    processes.count = count
    trainer = tasks.Trainer(task, task.prepare(), processes)
    assert isinstance(trainer.model.recurrent, nn.LiGRU)
    assert trainer.model.recurrent.share_statistics is (count > 1)
    assert trainer.optimiser.averaged.recurrent.share_statistics is False
