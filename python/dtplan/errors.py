"""The package's exceptions. They mirror the binary's exit statuses."""


class Error(Exception):
    """Anything that dtplan reports."""


class Rejection(Error):
    """The answer is no: nothing fits, or a plan is one that PyTorch cannot run."""


class InputError(Error):
    """A file, an option, a model or an argument is wrong."""


class MachineError(Error):
    """The machine lacks something: the binary, memory, disk space."""
