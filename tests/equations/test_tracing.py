import json
import math
import pickle

import numpy as np
import pytest
import torch

from grukit import cells
from grukit.equations import CellError, Equations, batch_norm, cell, sigmoid, tanh
from grukit.equations.norm_folding import folded_batch_norm
from grukit.equations.plan import plan_of
from grukit.equations.rewrites import with_recurrent_dropout


@pytest.mark.parametrize(("name", "count"), [("gru0", 38_700), ("gru1", 33_100), ("gru2", 32_900), ("gru3", 13_100)])
def test_the_published_parameter_counts(name, count):
    assert sum(map(math.prod, cells.CELLS[name].trace().shapes(28, 100).values())) == count


@pytest.mark.parametrize("name", cells.CELLS)
def test_equations_survive_json_and_pickle(name):
    equations = cells.CELLS[name].trace(bias=False, layer_norm=True)
    assert Equations.from_data(json.loads(equations.key)) == equations == pickle.loads(pickle.dumps(equations))
    assert not equations.biases


def test_a_cell_as_deep_as_the_limit_can_be_pickled():
    equations = cell(lambda p, x, h: sum([h] * 990, p.W @ x)).trace()
    assert pickle.loads(pickle.dumps(equations)) == equations


def test_equations_print_with_their_own_names():
    assert str(cells.mgu.trace()).splitlines() == [
        "f = sigmoid(W_f @ x + U_f @ h + b_f)",
        "c = tanh(W_h @ x + U_h @ (f * h) + b_h)",
        "h' = (1 - f) * h + f * c",
    ]


@pytest.mark.parametrize(
    ("name", "groups", "saved"),
    [("gru", [3], 4), ("gru0", [2, 1], 4), ("gru3", [1], 2), ("mgu", [1, 1], 3), ("ligru", [2], 3), ("mingru", [], 3)],
)
def test_the_plan_groups_products_and_saves_few_activations(name, groups, saved):
    plan = plan_of(folded_batch_norm(cells.CELLS[name].trace()))
    assert [len(group) for phase in plan.forward(True) for group in phase.products] == groups
    assert len(plan.backward.saved) == saved


def test_gates_of_parameters_alone_leave_the_time_loop():
    plan = plan_of(cells.gru3.trace())
    computed = [node.op for phase in plan.forward(True) for each in phase.loops for node in each.computes]
    assert "sigmoid" not in computed and "tanh" in computed


MISTAKES = {
    "cannot be sliced": lambda p, x, h: tanh(x[:2] + p.U @ h),
    "no .chunk: give each gate": lambda p, x, h: (p.W @ x).chunk(2),
    "no .T: write a product": lambda p, x, h: x @ p.W.T,
    "torch.cat: add one product": lambda p, x, h: p.W @ torch.cat([x, h]),
    r"inputs=\(.x., .gap.\)": lambda p, x, gap, h: p.W @ x + gap * h,
    "left side of @": lambda p, x, h: p.W @ x + h @ p.U,
    r"r \* \(p.U @ h\)": lambda p, x, h: p.W @ x + 0.5 * p.U @ h,
    "== and != cannot see values": lambda p, x, h: p.W @ x if h != 0 else h,
    "use where or maximum": lambda p, x, h: max(p.W @ x, h),
    "cannot call torch": lambda p, x, h: torch.tanh(p.W @ x),
    "cannot call torch, NumPy or math": lambda p, x, h: math.tanh(p.W @ x),
    "two shapes": lambda p, x, h: p.W @ x + p.W @ h,
    r"returns 1 value": lambda p, x, h, c: p.W @ x + c,
    "returns nothing": lambda p, x, h: None,
    "must use its input": lambda p, x, h: sigmoid(p.U @ h),
    "and numbers, not array": lambda p, x, h: p.W @ x + np.ones(3),
    "finite": lambda p, x, h: p.W @ x + math.inf,
    "takes an input product": lambda p, x, h: p.W @ x + batch_norm(p.U @ h, p.gain, p.shift),
    "must not share": lambda p, x, h: batch_norm(p.W @ x, p.gain, p.shift) * p.gain,
    "not a name": lambda p, x, h: getattr(p, "W; import os") @ x,
    "at most 1000": lambda p, x, h: sum((index * h for index in range(2, 5000)), p.W @ x),
    "name 'undefined'": lambda p, x, h: undefined(p.W @ x),  # noqa: F821
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_line(message):
    line = MISTAKES[message].__code__.co_firstlineno
    with pytest.raises(CellError, match=rf"test_tracing.py, line {line}\).*{message}"):
        cell(MISTAKES[message]).trace()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gru", {"gate_activation": "relu"}, r"stay in \[0, 1\]"),
        ("gru", {"gate_activation": lambda a: 1.01 * sigmoid(a)}, r"stay in \[0, 1\]"),
        ("libru", {"activation": "tanh"}, r"stay in \[0, 1\]"),
        ("gru", {"activation": "swish"}, "one of tanh"),
        ("gru", {"activation": torch.relu}, 'its name, such as "relu"'),
        ("gru", {"reset_after": "no"}, "True or False"),
        ("mgu", {"reset_after": False}, "no option 'reset_after'"),
        ("rnn", {"gate_activation": "sigmoid"}, "no option"),
    ],
)
def test_an_option_without_a_place_is_refused(name, options, message):
    with pytest.raises(CellError, match=message):
        cells.CELLS[name].trace(**options)


def test_recurrent_dropout_needs_a_recurrent_product():
    with pytest.raises(CellError, match="no place in mingru"):
        with_recurrent_dropout(cells.mingru.trace())
