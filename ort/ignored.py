"""What stands for the functions of ONNX Runtime that have no meaning here."""


def ignore(*args: object, **kwargs: object) -> None:
    """Has no meaning here: Thunkline keeps no log, sends nothing, and plans its own memory."""
