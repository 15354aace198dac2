"""The first input of a run's model file, and the way from there to the steps that the model reads."""

from typing import Any

from grukit.graph import GraphBuilder
from grukit.graph.metadata import Metadata, TableLayout
from grukit.tasks.builtin.inputs.encoded import standard_steps
from grukit.tasks.data import audio
from grukit.tasks.tracing.arrays import TracedArray


def traced_steps(builder: GraphBuilder, fitted: dict[str, Any]) -> tuple[TracedArray, Metadata]:
    """What `EncodedInputs.steps` gives, from an input of tokens, samples or raw numbers; and what describes that."""
    if fitted["kind"] == "text":
        vocabulary = ("", "\ufffd", *fitted["tokens"])
        tokens = TracedArray.sequence(builder, "tokens", integer=True)
        return tokens, Metadata(vocabulary=vocabulary, token_unit=fitted["unit"])
    if fitted["kind"] == "audio":
        return audio.traced_log_mel(builder, fitted["rate"], "causal" in fitted)
    layout, features = _layout(fitted), len(fitted["mean"])
    steps = TracedArray.sequence(builder, "steps", features + bool(layout.wait))
    waits = steps[:, features:] / layout.wait if layout.wait else None
    return standard_steps(steps[:, :features], waits, fitted), Metadata(table=layout, input_columns=layout.names)


def _layout(fitted: dict[str, Any]) -> TableLayout:
    codes = tuple(fitted.get("missing_codes", ()))
    if not (found := fitted.get("sequences")):
        return TableLayout(tuple(map(str, fitted.get("frame_columns", ()))), missing_codes=codes)
    return TableLayout(
        numbers=tuple(name for name in fitted["input"] if name not in found["categories"]),
        categories=tuple((name, tuple(values)) for name, values in found["categories"].items()),
        ids=tuple(found["id"]),
        times=tuple(found["time"]),
        wait=fitted.get("gap") if fitted.get("gaps") or "duration" in fitted else None,
        missing_codes=codes,
    )
