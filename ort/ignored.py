"""What stands for the functions of ONNX Runtime that have no meaning here."""


def ignore(*args: object, **kwargs: object) -> None:
    """Accepts any arguments and does nothing.

    Thunkline keeps no log, sends no telemetry, and plans its own memory.
    """
