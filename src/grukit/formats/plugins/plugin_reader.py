"""What the readers of the plug-ins' files share."""

from collections.abc import Mapping, Sequence

from grukit.errors import ModelError
from grukit.formats.common.model_reader import Arrays, CannotRunError, ImportedModel, ModelReader, Reference
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.graph import GraphBuilder, GraphValue, RecurrentStack, chain
from grukit.graph.metadata import SAMPLE_RATES


class PluginReader(ModelReader):
    """The program that runs these files is a C++ library, so `convert` has no independent reference for them."""

    def __init__(self, format: str, conventions: str, stacks: Mapping[str, RecurrentStack]) -> None:
        self.format, self.conventions, self.names, self._stacks = format, conventions, list(stacks), stacks

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        return ImportedModel(chain([self._stacks[name]], batch_first=True, names=[name]), self.references)

    @property
    def references(self) -> Sequence[Reference]:
        def run(inputs: Arrays) -> Arrays:
            raise CannotRunError("it is a C++ library, which grukit does not call")

        return [Reference(f"the source in {self.format}", run)]


def stated_rate(value: object) -> int | None:
    """Trainers write a sample rate as a number or as its digits, and something else where they do not know it."""
    digits = str(value).removesuffix(".0")
    return int(digits) if len(digits) < 9 and digits.isdecimal() and int(digits) in SAMPLE_RATES else None


def with_skip(builder: GraphBuilder, x: GraphValue, y: GraphValue, skip: int) -> GraphValue:
    """The output plus the first `skip` features of the input."""
    if not skip:
        return y
    if skip > x.shape[0] or skip not in (1, *y.shape):
        raise ModelError(f"its skip connection of {skip} features does not suit {x.shape[0]} in and {y.shape[0]} out")
    builder.name = "skip"
    return builder.pointwise(lambda a, b: a + b, y, builder.move(lambda index: index[:skip], x))
