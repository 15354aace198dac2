"""Shapes, the check of agreement, and the arithmetic of the tables, on made-up measurements."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from grukit.bench import chart
from grukit.bench.cases import Case, Shape
from grukit.bench.peers import PEERS
from grukit.bench.report import ResultTable
from grukit.bench.runner import Row, disagreements, misreadings
from grukit.bench.sections import OTHER_CELLS, SECTIONS, named
from grukit.bench.tables import SHAPES
from grukit.bench.wide import INTERFACES, OPTIONS, WIDE
from grukit.cli.bench import SECTIONS_HELP

CASE = Case("train", Shape(9, 3, 5, 7))
(TRAINING,), (CELLS,), (INT8,) = SECTIONS["training"], SECTIONS["cells"], SECTIONS["int8"]


@pytest.mark.parametrize("name", SECTIONS)
def test_a_section_is_in_the_help_and_refers_only_to_what_exists(name):
    assert name in SECTIONS_HELP or name == "gpu"
    for section in SECTIONS[name]:
        assert list(section.cases())
        assert {column.peer for column in section.columns.values()} <= PEERS.keys()
        assert {each for figure in section.figures for each in (*figure.numerators, figure.denominator)} <= {
            *section.columns,
            None,
        }


def test_names_choose_sections():
    assert named([], "cpu") == ["training", "sequences", "steps"]
    assert named(["all"], "cpu") == [name for name in SECTIONS if name != "gpu"]
    assert named([], "cuda") == ["gpu"]


def test_the_other_cells_cover_all_shapes_between_them_and_a_chosen_cell_has_all():
    assert {case.shape for case in CELLS.cases()} == set(SHAPES["train"])
    assert {case.cell for case in CELLS.cases()} == set(OTHER_CELLS)
    assert [(case.cell, case.shape) for case in CELLS.cases(only=["mgu"])] == [("mgu", s) for s in SHAPES["train"]]


def test_a_pruned_case_keeps_whole_blocks_of_the_dense_weights():
    dense = Case("step", Shape(1, 1, 200, 320))
    ((whole,), (pruned,)) = dense.weights(), replace(dense, density=0.1).weights()
    blocks = (pruned["W_z"] != 0).reshape(20, 16, 50, 4).mean((1, 3))
    assert set(blocks.flat) == {0, 1} and 0.07 < blocks.mean() < 0.13
    np.testing.assert_array_equal(pruned["W_z"], whole["W_z"] * (pruned["W_z"] != 0))


def test_drawn_shapes_follow_the_seed_and_suit_their_section():
    first, again, other = ([case.shape for case in INT8.cases(drawn=20, seed=seed)] for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) == 40
    assert all(shape.hidden >= 256 for shape in first)
    assert all(shape.time == 1 for shape in first[20:])


@pytest.mark.parametrize(
    ("changes", "factor", "agrees"),
    [
        ({}, 1 + 1e-6, True),
        ({}, 1.001, False),
        ({}, np.nan, False),
        ({"precision": "int8"}, 1.01, True),
        ({"precision": "int8"}, 1.2, False),
        ({"lengths": "full", "packed": True}, 2, False),
        ({"cell": "mgu"}, 2, True),  # another function
    ],
)
def test_results_of_the_same_function_must_agree(changes, factor, agrees):
    values = np.arange(10.0)
    entries = {"theirs": ("torch", replace(CASE, **changes)), "ours": ("layer", CASE)}
    found = disagreements(entries, {"ours": [[values], [values]], "theirs": [[values * factor]]})
    assert (not found) == agrees


def test_a_peer_is_left_out_only_where_another_confirms_grukit():
    right, wrong, entries = [np.ones(3)], [np.zeros(3)], dict.fromkeys(("ours", "a", "b"), ("runtime", CASE))
    assert list(misreadings(entries, {"ours": [right], "a": [right], "b": [wrong, wrong]})) == ["b"]
    assert not misreadings(entries, {"ours": [wrong], "a": [right], "b": [right]})


def table_of(section, *values, **notes):
    return ResultTable(section, [Row(CASE, each, **notes) for each in values])


def test_a_figure_takes_the_faster_peer_of_each_row_and_the_geometric_mean():
    table = table_of(TRAINING, {"grukit": 1, "torch": 50, "JAX": 8}, {"grukit": 2, "torch": 2.25, "JAX": 9})
    assert [line[-2:] for line in table.cells()[1:]] == [["50.0", "8.00"], ["1.12", "1.12"]]
    assert table.summary_cells() == [["× torch", "7.50", "1.12"], ["× faster peer", "3.00", "1.12"]]
    assert "7.5×" in chart.svg([table], "a machine").decode()


def test_the_wide_section_draws_every_interface_and_option_from_its_seed():
    first, again, other = (list(islice(WIDE.cases(drawn=200, seed=seed), 200)) for seed in (1, 1, 2))
    assert first == again != other
    assert {case.interface for case in first} == INTERFACES.keys()
    assert {word for case in first for word in WIDE.label(case).split()} >= OPTIONS.keys()
    assert {peer for case in first for peer, _ in WIDE.entries(case).values()} <= PEERS.keys()


def test_the_wide_table_lists_the_worst_first_with_its_fastest_peer():
    values = {"grukit": 1, "torch": 50}, {"grukit": 4, "ONNX Runtime": 9, "OpenVINO": 2}, {"grukit": 1}
    table = ResultTable(WIDE, [Row(replace(CASE, interface="Model"), each) for each in values])
    assert [line[2:] for line in table.cells()[1:]] == [["OpenVINO: 2.00 s", "0.50"], ["torch: 50.0 s", "50.0"]]


def test_the_worst_row_of_a_cost_is_its_highest():
    table = table_of(CELLS, {"grukit": 0.5, "our GRU": 1}, {"grukit": 1.4, "our GRU": 1})
    assert [summary.worst for summary in table.summaries()] == [1.4]


def test_a_missing_peer_is_named_under_the_table_and_left_out_of_the_chart():
    table = table_of(TRAINING, {"grukit": 1, "torch": 50}, missing={"JAX": "jax"})
    assert table.notes() == ["Skipped JAX: jax is not installed."]
    assert "JAX" not in chart.svg([table], "a machine").decode()
