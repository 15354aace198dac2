"""`grukit bench` from end to end, with its processes. What it measures is checked, and never how long that took."""

import json
import sys
from xml.etree import ElementTree

import pytest
from formats.support import DATA

from grukit.bench import example_models, runner
from grukit.bench.cases import Shape
from grukit.bench.runner import Runner
from grukit.bench.sections import SECTIONS

TINY = "9,3,5,7"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_tables_json_and_chart_with_a_missing_peer(bench, tmp_path, monkeypatch):
    (tmp_path / "openvino.py").write_text("raise ModuleNotFoundError(name='openvino')")
    monkeypatch.syspath_prepend(tmp_path)
    code, out, _ = bench("steps", "--shape", TINY, "--json", tmp_path / "b.json", "--plot", tmp_path / "b.svg")
    assert code == 0
    assert "Skipped OpenVINO: openvino is not installed." in out
    (table,) = json.loads((tmp_path / "b.json").read_text())["tables"]
    (row,) = table["rows"]
    assert row["values"].keys() == row["tails"].keys() == {"grukit", "ONNX Runtime"}
    assert [len(each) for each in row["rounds"].values()] == [2, 2]
    assert table["figures"][0]["values"] == [row["values"]["ONNX Runtime"] / row["values"]["grukit"]]
    assert ElementTree.parse(tmp_path / "b.svg").getroot().tag.endswith("svg")


def test_a_model_file_with_a_carried_state(bench, tmp_path):
    source = example_models.example("noise suppressor", "step", 0)
    source.graph.output[0].name = next(each for each in source.graph.node if "state1_out" in each.output).output[0] = (
        "next"
    )
    (path := tmp_path / "mine.onnx").write_bytes(source.SerializeToString())
    code, out, _ = bench("--model", path, "--carry", "next=state1", "--json", tmp_path / "b.json")
    assert code == 0 and "mine.onnx" in out
    for table in json.loads((tmp_path / "b.json").read_bytes())["tables"]:
        (row,) = table["rows"]
        assert {*row["values"], *row["missing"]} == {"grukit", "ONNX Runtime", "OpenVINO", "tract"}


def test_the_peers_get_any_other_file_as_grukit_exports_it(bench):
    code, out, _ = bench("models", "--model", DATA / "keras2.h5")
    assert code == 0 and "grukit's export" in out and "Single frames were not timed" in out and "µs" in out


def test_a_call_that_torch_cannot_run_on_this_processor_is_left_out(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    code, _, _ = bench("autocast", "--shape", TINY, "--json", tmp_path / "b.json")
    (table,) = json.loads((tmp_path / "b.json").read_bytes())["tables"]
    assert code == 0 and len(table["rows"]) == 2
    assert all({*row["values"], *row["failures"]} == {"grukit", "torch", "our float32"} for row in table["rows"])


def test_a_row_that_disagrees_is_not_timed_and_fails_the_command(bench, monkeypatch):
    monkeypatch.setitem(runner.TOLERANCES, "float32", (-1,))
    code, out, err = bench("steps", "--shape", TINY)
    assert code == 1
    assert "Not timed at 1,3,5,7" in out
    assert "µs" not in out
    assert "disagree" in err


def test_the_tables_for_a_gpu_run_on_the_cpu_too():
    with Runner(threads=1, rounds=1, seconds=0, pin=sys.platform == "linux") as timer:
        for section in SECTIONS["gpu"]:
            (case,) = section.cases([Shape(9, 3, 5, 7)], only=["mgu"])
            assert timer.measure(section, case).values.keys() == section.columns.keys()


@linux
def test_peak_memory_is_that_of_the_output_without_gradients():
    section = SECTIONS["growth"][1]
    _, case = section.cases([Shape(2000, 16, 5, 7)])
    with Runner(threads=1, rounds=1, seconds=0) as timer:
        row = timer.measure(section, case)
    assert row.values["10× length"] == pytest.approx(20_000 * 16 * 7 * 4, rel=0.2)


def test_first_calls_and_start_up_are_measured():
    with Runner(threads=1, rounds=1, seconds=0) as timer:
        for section in SECTIONS["start"][1:]:
            (case,) = section.cases([Shape(9, 3, 5, 7)])
            assert timer.measure(section, case).values.keys() == section.columns.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainig"], "no section 'trainig'"),
        (["--shape", "100,32,64"], "four positive sizes"),
        (["--shape", "100,0,64,64"], "four positive sizes"),
        (["--shape", "100,-3,64,64"], "four positive sizes"),
        (["--shape", "1000000,1000,64,64"], "too large"),
        (["steps", "--model", __file__], "belongs to the section models"),
        (["models", "--carry", "a=b"], "to one --model"),
        (["--cell", "gru9"], "not 'gru9'"),
        (["--threads", "100000"], "may use only"),
        (["--device", "cuda:99"], "no GPU called"),
        (["--plot", "chart.png"], ".svg file"),
        (["--json", "no/such/folder.json"], "folder that exists"),
        (["memory", "--plot", "chart.svg"], "nothing to plot"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_timed(bench, arguments, message):
    code, out, err = bench(*arguments)
    assert (code, out) == (1, "")
    assert message in err
