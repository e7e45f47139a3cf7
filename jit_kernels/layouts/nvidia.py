"""What the engine uses of the CUDA driver and of cuBLASLt, by the names in NVIDIA's headers.

`tests/engine/cuda/test_headers.py` checks all of it against those headers.
"""

from enum import IntEnum, auto

import numpy as np

#: The CUDA version whose signatures are used. Some functions have others in later versions.
API_VERSION = 12000


class DriverFunction(IntEnum):
    """The driver's table of functions."""

    cuInit = 0
    cuGetErrorName = auto()
    cuDeviceGetCount = auto()
    cuDeviceGet = auto()
    cuDeviceGetAttribute = auto()
    cuDevicePrimaryCtxRetain = auto()
    cuCtxPushCurrent = auto()
    cuCtxPopCurrent = auto()
    cuPointerGetAttribute = auto()
    cuMemAlloc = auto()
    cuMemFree = auto()
    cuMemHostAlloc = auto()
    cuMemFreeHost = auto()
    cuMemcpy = auto()
    cuMemcpyAsync = auto()
    cuModuleLoadData = auto()
    cuModuleGetFunction = auto()
    cuFuncGetAttribute = auto()
    cuFuncSetAttribute = auto()
    cuLaunchKernel = auto()
    cuStreamCreate = auto()
    cuStreamDestroy = auto()
    cuStreamGetId = auto()
    cuStreamSynchronize = auto()
    cuStreamWaitEvent = auto()
    cuEventCreate = auto()
    cuEventDestroy = auto()
    cuEventRecord = auto()
    cuEventQuery = auto()
    cuEventSynchronize = auto()
    cuEventElapsedTime = auto()
    cuStreamBeginCapture = auto()
    cuStreamEndCapture = auto()
    cuGraphCreate = auto()
    cuGraphAddKernelNode = auto()
    cuGraphAddMemcpyNode = auto()
    cuGraphAddChildGraphNode = auto()
    cuGraphInstantiateWithFlags = auto()
    cuGraphExecKernelNodeSetParams = auto()
    cuGraphExecMemcpyNodeSetParams = auto()
    cuGraphExecChildGraphNodeSetParams = auto()
    cuGraphLaunch = auto()
    cuGraphDestroy = auto()
    cuGraphExecDestroy = auto()


class BlasFunction(IntEnum):
    """cuBLASLt's table of functions."""

    cublasLtCreate = 0
    cublasLtMatmulDescCreate = auto()
    cublasLtMatmulDescSetAttribute = auto()
    cublasLtMatmulDescDestroy = auto()
    cublasLtMatrixLayoutCreate = auto()
    cublasLtMatrixLayoutSetAttribute = auto()
    cublasLtMatrixLayoutDestroy = auto()
    cublasLtMatmulPreferenceCreate = auto()
    cublasLtMatmulPreferenceSetAttribute = auto()
    cublasLtMatmulPreferenceDestroy = auto()
    cublasLtMatmulAlgoGetHeuristic = auto()
    cublasLtMatmul = auto()


CUDA_ERROR_INVALID_VALUE = 1
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_DEVICE_UNAVAILABLE = 46
CUDA_ERROR_INVALID_CONTEXT = 201
CUDA_ERROR_CONTAINED = 226
CUDA_ERROR_INVALID_HANDLE = 400
CUDA_ERROR_ILLEGAL_STATE = 401
CUDA_ERROR_NOT_READY = 600
CUDA_ERROR_ILLEGAL_ADDRESS = 700
CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701
CUDA_ERROR_LAUNCH_TIMEOUT = 702
CUDA_ERROR_ASSERT = 710
CUDA_ERROR_HARDWARE_STACK_ERROR = 714
CUDA_ERROR_ILLEGAL_INSTRUCTION = 715
CUDA_ERROR_MISALIGNED_ADDRESS = 716
CUDA_ERROR_INVALID_ADDRESS_SPACE = 717
CUDA_ERROR_INVALID_PC = 718
CUDA_ERROR_LAUNCH_FAILED = 719
CUDA_ERROR_TENSOR_MEMORY_LEAK = 721
CUDA_ERROR_SYSTEM_NOT_READY = 802
CUDA_ERROR_MPS_CLIENT_TERMINATED = 810
CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900
CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE = 910
CUDA_ERROR_EXTERNAL_DEVICE = 911

#: After these the context is lost, and every call fails.
STICKY = {
    *(CUDA_ERROR_CONTAINED, CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_TIMEOUT),
    *(CUDA_ERROR_ASSERT, CUDA_ERROR_HARDWARE_STACK_ERROR, CUDA_ERROR_ILLEGAL_INSTRUCTION),
    *(CUDA_ERROR_MISALIGNED_ADDRESS, CUDA_ERROR_INVALID_ADDRESS_SPACE, CUDA_ERROR_INVALID_PC),
    *(CUDA_ERROR_LAUNCH_FAILED, CUDA_ERROR_TENSOR_MEMORY_LEAK, CUDA_ERROR_MPS_CLIENT_TERMINATED),
    CUDA_ERROR_EXTERNAL_DEVICE,
}

CU_STREAM_LEGACY = 1
CU_STREAM_PER_THREAD = 2
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_EVENT_DISABLE_TIMING = 2
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEMORYTYPE_UNIFIED = 4
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

CUDA_R_32F = 0
CUDA_R_64F = 1
CUDA_R_16F = 2
CUDA_R_16BF = 14
CUBLAS_STATUS_ALLOC_FAILED = 3
CUBLAS_STATUS_INVALID_VALUE = 7
CUBLAS_STATUS_NOT_SUPPORTED = 15
CUBLAS_OP_N = 0
CUBLAS_OP_T = 1
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_64F = 70
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUBLASLT_EPILOGUE_DEFAULT = 1
CUBLASLT_EPILOGUE_RELU = 2
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_MATMUL_DESC_TRANSA = 3
CUBLASLT_MATMUL_DESC_TRANSB = 4
CUBLASLT_MATMUL_DESC_EPILOGUE = 7
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


def _structure(fields: str) -> np.dtype:
    """Returns the dtype of a C struct. A field is 8 bytes unless a NumPy type follows its name."""
    pairs = (field.partition(":") for field in fields.split())
    return np.dtype([(name, type_ or "i8") for name, _, type_ in pairs], align=True)


_END = "_XInBytes _Y _Z _LOD _MemoryType:u4 _Host _Device _Array {} _Pitch _Height "

CUDA_KERNEL_NODE_PARAMS = _structure(
    "func gridDimX:u4 gridDimY:u4 gridDimZ:u4 blockDimX:u4 blockDimY:u4 blockDimZ:u4 "
    "sharedMemBytes:u4 kernelParams extra kern ctx"
)
CUDA_MEMCPY3D = _structure(
    _END.replace("_", "src").format("reserved0")
    + _END.replace("_", "dst").format("reserved1")
    + "WidthInBytes Height Depth"
)
cublasLtMatmulHeuristicResult_t = _structure(  # noqa: N816
    "algo:8u8 workspaceSize state:u4 wavesCount:f4 reserved:4i4"
)

# Every GPU that CUDA 13 runs on has these limits.
MOST_THREADS = 1024
MOST_BLOCK = 1024, 1024, 64
MOST_GRID = 2**31 - 1, 65535, 65535
#: The shared memory of a block, unless its kernel has opted in to more.
MOST_SHARED_BYTES = 48 << 10
MOST_PARAMETER_BYTES = 4096
