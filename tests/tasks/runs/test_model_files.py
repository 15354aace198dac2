"""Each run's model file gives, from raw inputs, what `predict` gives."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile

import grukit
from grukit import tasks
from grukit.errors import ArgumentError, ArgumentTypeError, DataError

SMALL = {"hidden": 8, "epochs": 2}
GOOD, BAD = ["witty", "warm", "clever", "Größe"], ["dull", "flat", "don’t", "tiresome"]


def deployed(run, folder):
    grukit.save(run.to_model(), folder / "model.safetensors")
    return grukit.load(folder / "model.safetensors")


def output(model, raw, **keywords):
    return model(model.encode(raw, **keywords))[0]


def probabilities(table, model):
    return table[[f"probability_{label}" for label in model.graph.metadata.labels]].to_numpy()


def blended(run):
    """Gives both models a say, whatever so short a run made of them."""
    run.model.linear.blend[:] = 0.7
    return run


def reviews(count=80):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice([*(GOOD, BAD)[n % 2], "a", "film", "!"], rng.integers(2, 9))) for n in range(count)]
    return texts, ["good", "bad"] * (count // 2)


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    return tasks.train("classify", reviews(), tmp_path_factory.mktemp("reviews"), **SMALL)


@pytest.fixture(scope="module")
def engines():
    """A long table with missing readings, uneven times and a category."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"engine": np.repeat(range(40), 15), "heat": rng.normal(500, 20, 600)})
    table["when"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(1, 4, 600).cumsum(), "min")
    table["mode"], table["wear"] = rng.choice(["idle", "Full"], 600), table.groupby("engine")["heat"].cumsum()
    return table.assign(heat=table["heat"].mask(rng.random(600) < 0.2))


def test_texts_are_classified_with_their_ngrams(text_run):
    model = grukit.load(text_run.path)
    texts = ["A WITTY ﬁlm, witty!", "don't", "", "unheard-of " + "clever" * 60, "größe " * 300]
    table = text_run.predict(texts[:2] + texts[3:])
    found = np.array([output(model, text) for text in texts[:2] + texts[3:]])
    np.testing.assert_allclose(found, probabilities(table, model), atol=2e-5)
    assert [*map(model.decode, found)] == list(table["label"]) and np.isfinite(output(model, "")).all()
    assert {"witty", "!"} < {*model.graph.metadata.vocabulary} and model.graph.metadata.ngram_buckets


def test_a_number_is_predicted_from_a_text_of_characters(tmp_path):
    rng = np.random.default_rng(0)
    genes = ["".join(rng.choice([*"ACGT"], rng.integers(9, 30))) for _ in range(60)]
    run = blended(tasks.train("regress", (genes, [1.5 * gene.count("G") for gene in genes]), **SMALL))
    model, new = deployed(run, tmp_path), ["g", "GATTACA  Nx", genes[0]]
    assert model.metadata.token_unit == "character"
    np.testing.assert_allclose([output(model, gene)[0] for gene in new], run.predict(new)["prediction"], atol=1e-3)


def test_a_run_is_loaded_inspected_converted_and_compiled_without_torch(text_run, tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "sklearn", "pandas", "scipy"]))
import grukit
from grukit.cli import main
run = {str(text_run.path)!r}
for command in (["inspect", run], ["convert", run, "small.safetensors"], ["compile", run, "--out", "c"]):
    try:
        main(command)
    except SystemExit as stop:
        assert not stop.code, command
model = grukit.load("small.safetensors")
print(model.decode(model(model.encode("a dull flat film"))[0]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "Labels: 'good', 'bad'." in done.stdout and '"witty"' in (tmp_path / "c/model.h").read_text("utf-8")
    assert done.stdout.splitlines()[-1] == text_run.predict("a dull flat film")["label"][0]


@pytest.mark.parametrize("streaming", [False, True])
def test_words_are_tagged(streaming, tmp_path):
    sentences = [text.split() for text in reviews()[0]]
    tags = [["good" if word in GOOD else "other" for word in words] for words in sentences]
    run = tasks.train("tag", (sentences, tags), streaming=streaming, **SMALL)
    model, text = deployed(run if streaming else blended(run), tmp_path), "a Witty but dull film 2"
    table = run.predict(text)
    found = model.stream().run(model.encode(text.split())) if streaming else output(model, text)
    np.testing.assert_allclose(found, probabilities(table, model), atol=2e-5)
    assert model.decode(found) == list(table["label"])


@pytest.mark.parametrize(("cell", "streaming"), [("gru", False), ("grud", True)])
def test_each_step_of_a_table_with_gaps_is_predicted_and_streams(cell, streaming, engines, tmp_path):
    run = blended(tasks.train("regress", engines, id="engine", label="wear", cell=cell, streaming=streaming, **SMALL))
    model, rows = deployed(run, tmp_path), engines[engines["engine"] == 3].assign(heat=lambda t: t["heat"].shift())
    assert model.graph.metadata.input_columns == ("heat", "mode=Full", "mode=idle", "wait")
    expected, stream = run.predict(rows)["prediction"], model.stream()
    np.testing.assert_allclose(model.decode(output(model, rows))["prediction"], expected, rtol=1e-4, atol=0.05)
    plain = {name.upper(): [f"{each}+02:00" if name == "when" else each for each in rows[name]] for name in rows}
    np.testing.assert_allclose([stream.step(row)[0] for row in model.encode(plain)], expected, rtol=1e-4, atol=0.05)
    for bad, message in [
        (engines, "several values of 'engine'"),
        (rows[::-1], "oldest first"),
        (rows.drop(columns="when"), "needs the time of each row"),
        (rows.drop(columns="heat"), "needs the column 'heat'"),
        (rows.assign(heat="hot"), "must hold numbers"),
        (np.zeros((5, 2)), r"one sequence of \(steps, 3\)"),
    ]:
        with pytest.raises(DataError, match=message):
            model.encode(bad)


def test_a_table_is_encoded_as_training_reads_it(engines):
    """Codes for no value, a category that pandas holds as floats, one that is called None, and times in the index."""
    table = engines.assign(heat=engines["heat"].fillna(-999), mode=np.resize(["1", "None", "idle", "off", "up"], 600))
    model = tasks.train("regress", table, id="engine", label="wear", missing=-999, **SMALL).to_model()
    assert model.metadata.input_columns[:3] == ("heat", "mode=1", "mode=None")
    rows = table[:3].assign(heat=[510, -999, 490], mode=[1, np.nan, 1])
    expected = [[510, 1, 0], [np.nan, 0, 0], [490, 1, 0]]
    for same in (rows, rows.set_index(["engine", "when"]), rows.assign(mode=np.array(["1", None, " 1"], object))):
        np.testing.assert_array_equal(model.encode(same)[:, :3], expected)


@pytest.mark.parametrize("cell", ["lstm", "torch-gru"])
def test_an_estimator_deploys_for_sequences_of_any_length(cell, tmp_path):
    rng = np.random.default_rng(0)
    sequences = [rng.normal(100 + n % 3, size=(rng.integers(8, 20), 2)) for n in range(60)]
    new = [rng.normal(101, size=(length, 2)) for length in (1, 3, 17, 300)]
    new[2][[0, 5], 1] = np.nan
    if cell == "lstm":
        estimator = tasks.SequenceRegressor(cell=cell, **SMALL).fit(sequences, np.arange(60) % 3)
    else:
        estimator = tasks.SequenceClassifier(cell=cell, **SMALL).fit(sequences, ["z", "y", "x"] * 20)
    estimator.model_.linear.blend[:] = 0.7
    model = deployed(estimator, tmp_path)
    padded = np.stack([np.pad(each, ((0, 300 - len(each)), (0, 0))) for each in new], axis=1)
    found = model(padded, lengths=[len(each) for each in new])[0]
    if cell == "lstm":
        np.testing.assert_allclose(found[:, 0], estimator.predict(new), atol=1e-3)
    else:
        order = np.argsort(model.graph.metadata.labels)
        np.testing.assert_allclose(found[:, order], estimator.predict_proba(new), atol=1e-3)


@pytest.mark.parametrize(("task", "streaming"), [("classify", False), ("transcribe", False), ("transcribe", True)])
def test_recordings_go_in_as_samples(task, streaming, tones, tmp_path):
    run = tasks.train(task, tones, streaming=streaming, layers=1, **SMALL)
    model = deployed(blended(run) if task == "classify" else run, tmp_path)
    assert model.graph.metadata.sample_rate == 8000
    for length in (30, 2399):
        samples = 0.1 + np.sin(np.arange(length) ** 1.2 / 9) * np.random.default_rng(0).uniform(0.01, 0.2, length)
        soundfile.write(tmp_path / "new.wav", samples, 8000, "FLOAT")
        found = output(model, samples)
        if streaming:
            stream = model.stream()
            streamed = stream.run(model.encode(samples))[model.delay :: 2], stream.finish()
            np.testing.assert_allclose(np.vstack(streamed), found, atol=1e-5)
        if task == "classify":
            np.testing.assert_allclose(found, probabilities(run.predict(tmp_path / "new.wav"), model)[0], atol=1e-4)
        else:
            assert model.decode(found) + "\n" == run.predict(tmp_path / "new.wav")
    with pytest.raises(ArgumentTypeError, match="divide 16-bit samples"):
        model.encode(np.zeros(100, np.int16))


def assert_forecasts_agree(run, model, rows):
    table, found = run.predict(rows), model.decode(output(model, rows))
    assert list(found) == list(table.columns[-len(found) :])
    for name, column in found.items():
        size = np.nanmax(abs(rows[name.split("_")[0]]))
        np.testing.assert_allclose(column[: len(table)], table[name], atol=1e-3 * size, err_msg=name)
        assert np.isnan(column[len(table) :]).all()


def test_a_forecast_is_the_mean_of_the_network_and_smoothing(tmp_path):
    rng, steps = np.random.default_rng(0), np.arange(230)
    table = pd.DataFrame({"month": pd.date_range("2001-01-01", periods=230, freq="MS")})
    table["sales"] = (900 + 4 * steps) * (1 + 0.2 * np.sin(steps * np.pi / 6) + 0.03 * rng.normal(size=230))
    table["change"], table["heat"] = rng.normal(size=(2, 230)).cumsum(axis=1)
    options = {"label": ["sales", "change"], "input": "heat", "horizon": 15, "quantiles": [0.05, 0.25, 0.9]}
    run = tasks.train("forecast", table, split=(0.8, 0.1, 0.1), missing=-999, **options, **SMALL)
    run.model.share.fill_(0.4)
    model, gappy = deployed(run, tmp_path), table.copy()
    gappy.loc[[0, 1, 20, 225, 229], "sales"] = gappy.loc[[0, 100, 228], "heat"] = np.nan
    for rows in (table, gappy.fillna(-999), gappy[:30].set_index("month"), table[:7], table[:2]):
        assert_forecasts_agree(run, model, rows)
    with pytest.raises(DataError, match="skip some steps"):
        model.encode(table.drop(index=50))
    with pytest.raises(DataError, match="closer in time than the model's steps"):
        model.encode(table.assign(month=pd.date_range("2001-01-01", periods=230, freq="W")))


def test_a_forecast_holds_the_effects_of_known_columns_and_of_the_year_for_each_id(tmp_path):
    rng, days = np.random.default_rng(0), pd.bdate_range("2021-01-01", periods=560)
    shops = []
    for name, size in (("north", 1), ("south", 50)):
        price, day = rng.uniform(1, 2, 560), rng.choice(["", "Fair"], 560, p=[0.9, 0.1])
        sales = 9 - 2 * price + 3 * (day == "Fair") + 2 * np.sin(days.day_of_year / 58) + rng.normal(0, 0.2, 560)
        shops.append(pd.DataFrame({"shop": name, "date": days, "sales": size * sales, "price": price, "day": day}))
    options = {"id": "shop", "label": "sales", "known": ["price", "day"], "horizon": 7, "split": (0.8, 0.1, 0.1)}
    run = tasks.train("forecast", pd.concat(shops), **options, **SMALL)
    run.model.share.fill_(1)
    model = deployed(run, tmp_path)
    assert model.graph.metadata.input_columns == ("sales", "price", "day=fair", "day")
    for shop, planned in zip(shops, (7, 3), strict=True):
        assert_forecasts_agree(run, model, rows := shop.assign(sales=shop["sales"].iloc[:-planned]))
    with pytest.raises(DataError, match="'east' is new"):
        model.encode(rows.assign(shop="east"))
    with pytest.raises(DataError, match="give the next 7 values"):
        model.encode(shops[0])


def test_a_text_model_reads_and_names_its_characters(prose, tmp_path):
    run = tasks.train("text", prose, tmp_path, layers=1, streaming=True, **SMALL)
    model = grukit.load(tmp_path)
    assert "the gat" + model.decode(output(model, "the gat")[-1]) + "\n" == run.predict(
        "the gat", length=1, temperature=0
    )


def test_translate_and_what_needs_the_end_of_the_input_are_refused_by_name(tmp_path):
    with pytest.raises(ArgumentError, match="translate task has no use for --streaming"):
        tasks.train("translate", reviews(), streaming=True)
    for name in ("blend", "bidirectional"):
        with pytest.raises(ArgumentError, match=f"--{name} needs the end of the input"):
            tasks.train("classify", reviews(), streaming=True, **{name: True})
    (tmp_path / "settings.json").write_text('{"settings": {"task": "translate"}}')
    with pytest.raises(FileNotFoundError, match=r"a run of translate has none.*grukit predict"):
        grukit.load(tmp_path)
