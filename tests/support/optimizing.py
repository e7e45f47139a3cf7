"""Models as ONNX Runtime's two optimisers save them."""

import onnx
import onnxruntime
from llvmlite.binding import get_host_cpu_features


def native_block_size():
    """That of the models that ONNX Runtime saves and runs on this CPU."""
    features = get_host_cpu_features()
    return 8 if features.get("sse2") and not features.get("avx512f") else 16


def saved_by_session(model, path, level="ALL"):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
    )
    settings.optimized_model_filepath, settings.log_severity_level = str(path), 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    return path


def saved_as_bert(model, path):
    """By the transformer optimiser's defaults. Its own first step would import PyTorch."""
    from onnxruntime.transformers import optimizer

    basic = saved_by_session(model, path, "BASIC")
    optimizer.optimize_model(str(basic), "bert", opt_level=0).save_model_to_file(str(path))
    return path


def operators_in(path):
    nodes = onnx.load(path).graph.node
    return {f"{node.domain}::{node.op_type}".removeprefix("::") for node in nodes}
