"""The errors that the library raises on purpose."""


class RealizarError(Exception):
    """The base of every error that names a fault in a file, an argument or the machine."""


class FileError(RealizarError):
    """A source is missing, damaged, or disagrees with its own config."""


class UnsupportedError(RealizarError):
    """A sound file or option asks for something that is not implemented."""


class InputError(RealizarError, ValueError):
    """An argument is out of range or has the wrong shape."""


class MemoryBudgetError(RealizarError, MemoryError):
    """The work cannot be done in the memory that it may use. Nothing has been allocated."""


class NumericalError(RealizarError):
    """The model produced values that are not finite."""
