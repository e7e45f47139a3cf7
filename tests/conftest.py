import os
import signal
import sys
import tempfile

import pytest

pytest_plugins = ["support.devices"]
pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """Every pass is verified, and the run starts from an empty cache that its workers share.

    A test of native code must not pass because Python or ONNX Runtime has run it instead.
    """
    config.addinivalue_line("filterwarnings", "error::thunkline.errors.PythonTaskWarning")
    config.addinivalue_line("filterwarnings", "error::thunkline.ort.DelegationWarning")
    os.environ["THUNKLINE_VERIFY"] = "1"
    if "THUNKLINE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="thunkline-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["THUNKLINE_CACHE_DIR"] = folder.name
    if command := os.environ.get("THUNKLINE_TEST_COMPILER"):
        from support import cross

        config.add_cleanup(cross.compile_outside(command))


def pytest_collection_modifyitems(items):
    """Workers steal from the end, and each that gets one of these tests builds the package."""
    items.sort(key=lambda item: item.path.name != "test_shipping.py")


def pytest_runtest_setup(item):
    for marker, platforms in ("posix", "linux darwin"), ("linux", "linux"), ("windows", "win32"):
        if item.get_closest_marker(marker) and sys.platform not in platforms.split():
            pytest.skip(f"needs {marker}")


@pytest.fixture(params=[True, False], ids=["optimized", "plain"])
def options(request):
    """With and without the rewriter, always with a poisoned arena."""
    return {"optimize": request.param, "debug": True}


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """Its folder, which does not exist yet."""
    monkeypatch.setenv("THUNKLINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise `KeyboardInterrupt`. A job started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def forbid_compiling(monkeypatch):
    """Returns a function after whose call any new variant fails the test."""
    from thunkline.engine.api.plans import Plans

    def refuse(*args):
        pytest.fail("a new variant was compiled")

    return lambda: monkeypatch.setattr(Plans, "add", refuse)
