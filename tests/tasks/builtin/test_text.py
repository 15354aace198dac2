import json
import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

import grukit
from grukit import tasks
from grukit.tasks.builtin import text
from grukit.tasks.settings import Settings


@pytest.fixture(scope="module")
def run(prose, tmp_path_factory):
    return tasks.train(
        "text", prose, tmp_path_factory.mktemp("run"), hidden=16, layers=1, batch=8, epochs=8, learning_rate=0.03
    )


def test_the_test_score_is_the_saved_model_on_the_last_tenth(run, prose):
    whole, alphabet = prose.read_text("utf-8"), run.task.fitted["alphabet"]
    last = whole[-round(len(whole) / 10) :]
    codes = np.array([alphabet.index(character) for character in last])
    frames = np.eye(len(alphabet), dtype=np.float32)[codes[:-1]]
    logits = grukit.load(run.path / "model.safetensors").stream().run(frames).astype(np.float64)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), codes[1:]]
    assert run.metrics["test"]["nll"] == pytest.approx(losses.mean(), rel=1e-5)
    assert losses.mean() < 0.4  # the choice of a word costs ln 5 in 5.8 characters: 0.28
    counts = Counter(whole)
    entropy = -np.mean([math.log(counts[character] / len(whole)) for character in last])
    assert run.metrics["baseline"]["test"]["nll"] == pytest.approx(entropy, abs=0.01)


def test_scoring_in_rows_counts_every_character_once(run, prose):
    def knows_only_frequencies(codes, state):
        return run.task._log_frequencies().expand(*codes.shape, -1), state

    codes = run.task.read(prose)[: 3 * text.SCORED_ROW + 2]
    assert run.task.score(knows_only_frequencies, codes, True) == pytest.approx(run.task.baseline(codes), rel=1e-9)


def test_an_epoch_reads_all_of_the_text_and_carries_state_only_where_it_continues(prose):
    task = text.Text(Settings("text", prose, hidden=16, batch=4))
    train = task.prepare().train
    batches = task.batches(train, np.random.default_rng(0))
    positions = np.concatenate(batches)[:, :1] + np.arange(text.CHUNK)
    assert set((positions % len(train)).flat) == set(range(len(train)))
    assert positions.size < len(train) + 4 * text.CHUNK
    for batch, following in pairwise(batches):
        assert batch[0, 1] == np.array_equal(following[:, 0], batch[:, 0] + text.CHUNK)
    assert not batches[-1][0, 1]

    model = task.build().eval()
    halves = sum(task.loss(model, train, batch)[0] for batch in batches[:2])
    codes = train[(batches[0][:, 0] + np.arange(2 * text.CHUNK + 1)[:, None]) % len(train)].long()
    at_once = torch.nn.functional.cross_entropy(model(codes[:-1])[0].mT, codes[1:], reduction="sum")
    torch.testing.assert_close(halves, at_once)


@pytest.mark.parametrize(("split", "parts"), [(None, ["b", "a", "c"]), ((3, 87, 10), ["a", "b", "c"])])
def test_the_parts_are_separate_stretches_with_the_test_last(split, parts):
    task = text.Text(Settings("text", "", split=split))
    task._encode_part = lambda part, where: "".join(set(part))
    assert list(task.split("a" * 3 + "b" * 87 + "c" * 10)) == parts


def test_characters_that_only_the_test_has_are_unknown_and_reported(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("ab" * 95 + "c😀" * 5, encoding="utf-8")
    task = text.Text(Settings("text", tmp_path / "a.txt"))
    assert task.prepare().test.tolist() == [1, 2] * 5 + [0] * 10
    assert task.fitted["alphabet"][1:] == "ab"
    assert "10 character(s) that training never saw" in caplog.text


def test_a_folder_of_windows_files_reads_as_plain_text(tmp_path):
    (tmp_path / "1.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    (tmp_path / "2.TXT").write_text("three")
    assert text.Text(Settings("text", ""))._read(tmp_path) == {"train": "one\ntwo\nthree"}


def test_predict_streams_the_prompt_and_its_continuation(cli, run, tmp_path):
    assert cli("predict", run.path, "gate upd", "--length=4", "--temperature=0") == (0, "gate update \n", "")
    (tmp_path / "prompt.txt").write_text("cell\n res")
    assert list(run.stream(tmp_path / "prompt.txt", length=2, temperature=0)) == ["cell\n res", "e", "t", "\n"]
    run.predict(out=tmp_path / "sample.txt", seed=3)
    assert (tmp_path / "sample.txt").read_text("utf-8") == run.predict(seed=3) != run.predict(seed=4)


def test_evaluate_prints_the_model_beside_the_baseline(cli, run, prose):
    scores = json.loads(cli("evaluate", run.path, prose, "--json")[1])
    assert scores == run.evaluate(prose)
    table = cli("evaluate", run.path, prose)[1]
    assert f"{scores['model']['nll']:.4f}" in table
    assert f"{scores['baseline']['nll']:.4f}" in table


def test_the_demo_prints_a_sample_and_both_speeds(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("grukit.tasks.builtin.demo.TIMED_ROUNDS", 1)
    code, out, _ = cli("demo", "--seconds=0.3")
    assert code == 0
    assert "\nA function " in out
    assert "ms on torch.nn.GRU" in out
    assert not list(tmp_path.iterdir())


def test_the_rows_of_an_id_stay_in_one_part(tmp_path):
    rows = [f"{letter},{letter * 9},x y" for _ in range(3) for letter in "abcdefghij"]
    (tmp_path / "lines.csv").write_text("\n".join(["author,line,other", *rows]))
    task = text.Text(Settings("text", str(tmp_path / "lines.csv"), id="author", input="line"))
    parts = task.prepare()
    assert task.fitted["alphabet"][1:] == "\nbcdefghi"
    assert [len(part) for part in parts] == [240, 30, 30]
