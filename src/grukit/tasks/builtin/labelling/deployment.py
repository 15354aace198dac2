"""The model file of classify, tag and regress: the features, the recurrent model and the linear one in one graph."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from grukit.graph import Graph, GraphBuilder
from grukit.runtime.raw_data.tokens import PADDING
from grukit.tasks.builtin.inputs.ports import traced_steps
from grukit.tasks.builtin.labelling.linear import dense_features
from grukit.tasks.builtin.labelling.model import Labeller
from grukit.tasks.tracing import sequences
from grukit.tasks.tracing.arrays import TracedArray
from grukit.tasks.tracing.modules import as_tensor, traced_copy


def labelling_graph(
    model: Labeller, task: str, fitted: dict[str, Any], answers: Callable[[Any], tuple[str, Any, dict[str, Any]]]
) -> Graph:
    steps, metadata = traced_steps(builder := GraphBuilder(), fitted)
    linear, by_step, is_text = model.linear, model.pooling is None, fitted["kind"] == "text"
    own, other = linear.blend.tolist() if linear else (1, 0)
    # The n-grams of a text may take more steps than its tokens, which are then padded.
    mask = steps > PADDING if is_text and other and not by_step else None
    twin = traced_copy(model, mask)
    x, _ = twin.encoder(*[as_tensor(steps)[None]] * 2)
    lengths = (sequences.ones(x) if mask is None else mask).reduced("sum")
    scores = TracedArray(builder, twin.decide(x, as_tensor(lengths)[None]).value).reshape(1, -1) * own
    if linear and other and is_text:
        scores += other * linear.traced_text_scores(builder, by_step)
        metadata = replace(metadata, ngram_buckets=tuple(linear.columns.tolist()))
    elif linear and other:
        scores += other * linear.scores(dense_features(steps, by_step, fitted["segments"]))
    name, output, described = answers(scores)
    return (output if by_step else output[0]).as_output(name, replace(metadata, task=task, **described))
