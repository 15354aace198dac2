"""The interface of a model from samples to samples.

Such a model has one input, and its first output is the sound. A frame of each is a hop of samples. If that is one
sample, the values of any knobs follow it in the input.
"""

from grukit.errors import ArgumentError, ModelError
from grukit.graph import timing
from grukit.graph.model_graph import Graph
from grukit.graph.operations import Clock

# A model that turns more numbers than these and a sample into one takes a hop, as a detector of speech does.
MOST_UNNAMED_KNOBS = 8


def gives_samples(graph: Graph) -> bool:
    (port, *others), result, known = graph.free_inputs, graph.free_outputs[0], graph.metadata
    taken, given, clock = port.type.size, result.type.size, graph.types[result.value].clock
    paced = ("time" in port.axes and clock is not None and clock.rate == 1) or not graph.timed
    flat = all(max(each.shape, default=1) == each.type.size for each in (port, result))
    if others or port.integer or known.labels or known.output_columns or not (paced and flat):
        return False
    if given == 1:
        return bool(known.knobs) or taken <= 1 + MOST_UNNAMED_KNOBS
    # Two numbers may be a pair of channels, and an odd count is rather a spectrum than a hop.
    return taken == given and (known.stft is not None or (given > 2 and given % 2 == 0))


def knobs(graph: Graph) -> tuple[tuple[str, float, float], ...]:
    """The name, the lowest value and the highest value of each. A model of any other kind is refused."""
    inputs, result = graph.free_inputs, graph.free_outputs[0]
    if not gives_samples(graph):
        axes = " and ".join(str(each.axes) for each in inputs)
        raise ArgumentError(
            f"the model does not turn samples into samples: it takes {axes:.200} and gives {result.axes}. If those are "
            "spectra, give its STFT, such as --stft 512,256,sqrt-hann"
            + ". If some are states, name the output that feeds each with --carry OUTPUT=INPUT"
            * (len(inputs) > 1)
        )
    recorded, taken = graph.metadata.knobs, inputs[0].type.size
    count = taken - result.type.size
    if recorded and not len(recorded) == len({name for name, _, _ in recorded}) == count:
        raise ModelError(f"the model records {len(recorded)} knob(s), which do not suit its input of {taken} numbers")
    return recorded or tuple((str(number), 0, 1) for number in range(1, 1 + count))


def lag(graph: Graph) -> int:
    """The samples by which a stream's output lags behind its input."""
    stft = graph.metadata.stft
    return (stft.taps - 1 if stft and not graph.timed else timing.delay(graph)) * graph.free_outputs[0].type.size


def missing_hops(graph: Graph) -> int:
    """Those by which a whole result is shorter than its input, because convolutions have no padding."""
    result = graph.free_outputs[0]
    return max(0, -(graph.types[result.value].clock or Clock()).extra) + (result.short > 0)
