"""Quantises a model with ONNX Runtime's tools: `python quantizing.py SCHEME MODEL FOLDER`."""

import logging
import sys
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType


def in_blocks(model, path, accuracy_level=4):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=accuracy_level)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path), use_external_data_format=True)


def dynamically(model, path):
    del model.graph.value_info[:]
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(model, path, extra_options=options)


def in_float16(model, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(model), path)


class Images(quantization.CalibrationDataReader):
    def __init__(self, name):
        images = np.random.default_rng(0).uniform(-1, 1, (4, 1, 3, 224, 224))
        self.feeds = ({name: image} for image in images.astype(np.float32))

    def get_next(self):
        return next(self.feeds, None)


def statically(model, path, **settings):
    images = Images(model.graph.input[0].name)
    quantization.quantize_static(model, path, images, per_channel=True, **settings)


SCHEMES = {
    "4-bit": in_blocks,
    "4-bit-floats": lambda model, path: in_blocks(model, path, accuracy_level=None),
    "float16": in_float16,
    "int8": dynamically,
    "qdq": statically,
    "qoperator": lambda model, path: statically(
        model, path, quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8
    ),
}

if __name__ == "__main__":
    scheme, source, folder = sys.argv[1:]
    logging.disable(logging.WARNING)
    SCHEMES[scheme](onnx.load(source), Path(folder, "model.onnx"))
