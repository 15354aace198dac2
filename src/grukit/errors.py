"""The errors that grukit raises when what it was given is at fault. Any other exception from grukit is a bug."""


class GrukitError(Exception):
    """The base of all errors whose message names a mistake and its remedy. The command line prints them as one line."""


class ArgumentError(GrukitError, ValueError):
    """An argument or option has a value, shape or device that cannot be used."""


class ArgumentTypeError(GrukitError, TypeError):
    """An argument is the wrong kind of object."""


class CellError(GrukitError, ValueError):
    """A cell's equations or options are not valid."""


class ModelError(GrukitError, ValueError):
    """A model or its file is damaged, is past a limit, or holds something that grukit cannot run or store."""


class DataError(GrukitError, ValueError):
    """A data file cannot be read, can be read in two ways, or does not suit its task."""


class RunError(GrukitError, ValueError):
    """The folder of a training run is damaged, is in use, or does not suit the request."""


class DivergenceError(GrukitError, FloatingPointError):
    """Training stopped because its loss or gradients are not finite."""


class MissingExtraError(GrukitError, ImportError):
    """A package that the base install leaves out is needed."""
