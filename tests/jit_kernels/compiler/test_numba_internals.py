"""Each part of Numba that the engine relies on and that is not public.

Many would move without an error: an override that is never called, or a `getattr` with a default.
When one of these fails on a new release, follow the move before raising the bound in setup.cfg.
"""

import ctypes
import importlib
import inspect
import sys

import llvmlite.binding as llvm
import numba
import pytest
from numba import types
from numba.core import codegen, compiler, environment
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload, overload_method

from support import run_python
from thunkline.base import system
from thunkline.jit_kernels.compiler import compiling, stub

#: By module: the names that are imported or looked up, with the leading parameters of functions.
NAMES = {
    "core.cgutils": "alloca_once alloca_once_value for_range get_item_pointer "
    "get_or_insert_function memset raw_memcpy unpack_tuple",
    "core.compiler": "Flags "
    "compile_extra(typingctx,targetctx,func,args,return_type,flags,locals,library)",
    "core.compiler_lock": "global_compiler_lock._lock._is_owned",
    "core.environment": "Environment lookup_environment(env_name)",
    "core.errors": "TypingError",
    "core.registry": "cpu_target.typing_context.refresh cpu_target.typing_context.resolve_overload "
    "cpu_target.target_context.add_linking_libs(libs) "
    "cpu_target.target_context.call_internal_no_propagate(builder,fndesc,sig,args) "
    "cpu_target.target_context.call_conv.raise_error(builder,pyapi,status)",
    "core.runtime": "rtsys.initialize(ctx)",
    "cpython.unsafe.numbers": "leading_zeros trailing_zeros",
    "np.arrayobj": "populate_array(array,data,shape,strides,itemsize,meminfo)",
    "np.numpy_support": "as_dtype",
}


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in NAMES for name in NAMES[module].split()]
)
def test_a_name_is_where_it_was(module, name):
    path, _, parameters = name.rstrip(")").partition("(")
    item = importlib.import_module(f"numba.{module}")
    for part in path.split("."):
        item = getattr(item, part)
    if parameters:
        assert ",".join(inspect.signature(item).parameters).startswith(parameters)


def plus_one(x):
    return x + 1


@pytest.mark.parametrize(
    "method", ["_optimize_functions", "_optimize_final_module", "_finalize_final_module"]
)
def test_numba_calls_each_method_that_the_library_overrides(method, monkeypatch):
    calls, own = [], getattr(compiling._Unoptimised, method)
    assert method in dir(codegen.JITCodeLibrary)
    monkeypatch.setattr(
        compiling._Unoptimised, method, lambda *args: calls.append(method) or own(*args)
    )
    assert "@entry(" in str(compiling.entry_module(plus_one, "entry"))
    assert calls


@pytest.mark.parametrize(
    "flag",
    ["no_compile", "no_cpython_wrapper", "no_cfunc_wrapper", "nrt", "error_model", "no_rewrites"],
)
def test_the_compiler_knows_each_flag(flag):
    assert flag in compiler.Flags.options


def test_an_address_that_is_frozen_into_code_has_a_name_that_gives_it_away():
    absolute = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(system.symbol_address("llabs"))
    assert compiling.object_code(lambda x: absolute(x), "entry") is None
    assert compiling.object_code(plus_one, "entry") is not None


def test_an_environment_is_a_variable_with_a_known_prefix_and_lists_its_constants():
    compiled = numba.njit("int64(int64)")(plus_one).overloads[types.int64,]
    assert compiled.fndesc.env_name.startswith("_ZN08NumbaEnv")
    assert environment.lookup_environment(compiled.fndesc.env_name).consts == []


def test_the_runtime_has_the_function_that_releases_an_array():
    compiling.register_numba_symbols([])
    assert llvm.address_of_symbol("NRT_MemInfo_release")


def test_a_dispatcher_shows_its_options_signatures_and_cache():
    lazy, declared = numba.njit(fastmath=True)(plus_one), numba.njit("int64(int64)")(plus_one)
    assert type(lazy).__name__ == "CPUDispatcher"
    assert (lazy._can_compile, declared._can_compile) == (True, False)
    assert (lazy.targetoptions["fastmath"], lazy.locals, lazy.py_func) == (True, {}, plus_one)
    assert lazy.typingctx is cpu_target.typing_context
    assert type(lazy._cache).__name__ == "NullCache"


def test_the_registry_shows_who_overloads_what():
    def function(x):
        raise NotImplementedError

    def implementation(x):
        return lambda x: x

    overload(function)(implementation)
    overload_method(types.Array, "a_method_of_this_test")(implementation)
    registry = sys.modules["numba.core.typing.templates"].builtin_registry
    functions, attributes = (
        [t for t in templates if getattr(t, "_overload_func", None) is implementation]
        for templates in (registry.functions, registry.attributes)
    )
    assert function in [template.key for template in functions]
    assert [template._attr for template in attributes] == ["a_method_of_this_test"]


def test_types_and_intrinsics_are_recognised_by_their_modules():
    assert type(types.float32).__module__.startswith("numba.core.types")
    assert type(intrinsic(plus_one)).__module__ == "numba.core.extending"


def assigns(x):
    x[0] = 1


def adds(x):
    x += 1


def assigns_flat(x):
    x.flat[0] = 1


_helper = numba.njit(assigns_flat)


def calls_a_writer(x):
    _helper(x)


@pytest.mark.parametrize("function", [assigns, adds, assigns_flat, calls_a_writer])
def test_a_write_shows_in_the_text_of_an_error_or_in_the_typed_statements(function):
    read_only = types.Array(types.float64, 1, "C", readonly=True)
    with pytest.raises(stub.UndeclaredWriteError):
        stub._compile(function, (read_only,), False)


def test_the_simulator_has_the_classes_that_the_simulated_driver_uses():
    script = """
        import numpy as np
        from numba import cuda
        from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
        from numba.cuda.simulator.kernel import FakeCUDAKernel
        import threading

        def kernel(x):
            x[0] = hasattr(threading.current_thread(), "blockIdx")

        x = np.zeros(1)
        FakeCUDAKernel(kernel, device=False)[1, 1, 0, 0](FakeCUDAArray(x))
        print(x, type(cuda.to_device(x)) is FakeCUDAArray, FakeCUDAArray(x)._ary is x)
        print(type(cuda.stream()).__name__, ".cuda." in type(cuda.jit(kernel)).__module__)
    """
    assert run_python(script, NUMBA_ENABLE_CUDASIM=1).split() == [
        "[1.]",
        "True",
        "True",
        "stream",
        "True",
    ]


def test_numba_cuda_asks_for_the_device_where_the_toolchain_answers():
    script = """
        from numba import cuda
        from numba.cuda import dispatcher

        source = dispatcher.CUDADispatcher.compile_device
        source = getattr(source, "__wrapped__", source)
        kernel = cuda.jit(lambda x: None)
        print("get_current_device" in {*source.__code__.co_names} & {*vars(dispatcher)})
        print(type(kernel).__name__, ".cuda." in type(kernel).__module__)
        print("link" in kernel.targetoptions)
    """
    assert run_python(script, NUMBA_ENABLE_CUDASIM=0).split() == [
        "True",
        "CUDADispatcher",
        "True",
        "True",
    ]


def test_a_vectorized_function_shows_its_code():
    function = numba.vectorize(["f8(f4)"])(lambda x: x + 1)
    [compiled] = function._dispatcher.overloads.values()
    code = compiled.library._get_module_for_linking().get_function(compiled.fndesc.llvm_func_name)
    assert [str(argument.type) for argument in code.arguments] == ["ptr", "ptr", "float"]
