import inspect
from pathlib import Path

import numpy as np
import pytest

from grukit import tasks
from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.tasks.settings import option_specs


def test_values_are_stored_in_one_form():
    settings = tasks.Settings(
        "text", Path("a"), valid=Path("b"), split="8, 0,1", label="y", input=["a", "b"], cell=" GRU", hidden=np.int64(8)
    )
    expected = {"data": "a", "valid": "b", "split": (8, 0, 1), "label": ("y",), "input": ("a", "b"), "cell": "gru"}
    assert settings.given() == expected | {"task": "text", "hidden": 8, "seed": 0}
    assert type(settings.hidden) is int


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden", 2.5),
        ("layers", 65),
        ("dropout", 1),
        ("learning_rate", 0),
        ("weight_decay", float("inf")),
        ("seed", -1),
        ("label", 2.5),
        ("test", 3),
        ("attention", "perhaps"),
        ("split", (0.8, 0.2)),
        ("split", (0.8, float("nan"), 0.1)),
        ("split", (1.1, -0.2, 0.1)),
    ],
)
def test_a_bad_value_is_refused_by_the_name_of_its_option(name, value):
    with pytest.raises(ArgumentError, match="--" + name.replace("_", "-")):
        tasks.Settings("text", "a.txt", **{name: value})


def test_a_misspelt_option_and_data_that_is_no_path_are_named(tmp_path):
    with pytest.raises(ArgumentTypeError, match=r"no option 'epoch'.*epochs"):
        tasks.train("text", "a.txt", tmp_path, epoch=3)
    with pytest.raises(ArgumentTypeError, match="path of a file or folder, not str and int"):
        tasks.train("text", 12, tmp_path)


@pytest.mark.parametrize("name", tasks.__all__)
def test_help_on_a_public_name_shows_an_example(name):
    assert "Example:" in inspect.getdoc(getattr(tasks, name))


def test_help_on_settings_names_every_option():
    assert [name for name in option_specs(tasks.Settings) if name not in tasks.Settings.__doc__] == []
