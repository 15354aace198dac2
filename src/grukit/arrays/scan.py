"""One direction of a layer as a loop of array operations, with its lengths, resets and dropout mask."""

from collections.abc import Mapping, Sequence

from grukit.arrays.library import Array, Library, inputs_in
from grukit.equations import Node
from grukit.equations.nodes import FRESH, state
from grukit.equations.plan import products_of_inputs
from grukit.equations.sizes import Sizes


def scan(
    library: Library,
    sizes: Sizes,
    weights: Mapping[str, Array],
    x: Array,
    states: Sequence[Array],
    valid: Array | None,
    resets: Array | None,
    mask: Array | None,
    reverse: bool,
    watched: Sequence[Node],
) -> tuple[list[Array], list[Array]]:
    """Return the values of the `watched` nodes at every step, with zeros for padding, and the final states.

    x is (time, batch, features), `valid` and `resets` are bool (time, batch), and `mask` is (batch, `sizes.mask`).
    Each state is (batch, size), and there are none where no state precedes.
    """
    module, zero, one = library.module, library.constant(0, x), library.constant(1, x)
    flags = {}
    if valid is not None:
        flags["valid"] = valid[..., None]
        x = module.where(flags["valid"], x, zero)  # padding may hold NaN
    if resets is not None:
        resets = resets if valid is None else resets & valid
        if reverse:  # going back, the boundary before a step is met after that step
            resets = module.concatenate([resets[1:], module.zeros_like(resets[:1])], 0)
        flags["resets"] = resets[..., None]
    inputs = inputs_in(sizes, x)
    ahead = [*inputs, *products_of_inputs(sizes.updates)]
    started = module.zeros_like(module.sum(x[:1, :, :1], 0))  # (batch, 1), and placed on the devices as the rows are
    masks = {} if mask is None else {each: mask[:, : each.value] for each in sizes.masks}

    def step(carry: list[Array], frames: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        (*before, fresh), flagged = carry, dict(zip(flags, frames[len(ahead) :], strict=True))
        if resets is not None:
            before = [module.where(flagged["resets"], zero, each) for each in before]
            fresh = module.where(flagged["resets"], one, fresh)
        known = dict(zip(ahead, frames, strict=False)) | {FRESH: fresh} | masks
        known |= {state(index): each for index, each in enumerate(before)}
        found = library.values((*watched, *sizes.updates), sizes, weights, known, started)
        after = [*found[len(watched) :], started]
        if valid is not None:
            after = [module.where(flagged["valid"], *pair) for pair in zip(after, (*before, fresh), strict=True)]
        return after, found[: len(watched)]

    zeros = [library.widened(started, started, size) for size in sizes.states]
    frames = [*library.values(ahead, sizes, weights, inputs, x), *flags.values()]
    (*finals, _), seen = library.scan(step, [*states, started] if states else [*zeros, started + 1], frames, reverse)
    return seen if valid is None else [module.where(flags["valid"], each, zero) for each in seen], finals
