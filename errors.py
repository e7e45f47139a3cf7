"""The exception classes. Each message says where, what was expected and what came."""


class ThunklineError(Exception):
    """The base of every error that the engine raises."""


class InputError(ThunklineError):
    """An argument has the wrong name, dtype, rank, size or value."""


class ModelError(ThunklineError):
    """A model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(ThunklineError):
    """The request is valid, but the engine has no kernel or device for it."""


class TraceError(ThunklineError):
    """A function did something that cannot be recorded as a graph."""


class KernelError(ThunklineError):
    """A kernel failed to compile or raised. The original exception is the `__cause__`."""


class NotFiniteError(ThunklineError):
    """With `check_finite=True`, a task produced NaN or infinity."""


class OutOfMemoryError(ThunklineError):
    """A call needs more memory than the system or `memory_limit` gives."""


class InternalError(ThunklineError):
    """The engine broke one of its own invariants."""


class DeviceError(ThunklineError):
    """A GPU is missing, or its driver reported a failure."""
