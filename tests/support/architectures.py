"""Architectures of `transformers` with seeded weights, exported by both of PyTorch's exporters.

`python architectures.py FOLDER NAME...` writes `NAME.dynamo.onnx` and
`NAME.script.onnx`. A transformer has the widths of a published checkpoint, and at most four layers.
"""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

EXPORTERS = "dynamo", "script"


class Architecture(NamedTuple):
    #: A class of `transformers`, and what its configuration changes.
    model: str
    settings: dict
    #: The shape of each input. Tokens are integers, and a mask is all ones.
    shapes: dict
    is_convolutional: bool = False


def _widths(hidden, heads, inner=None, **others):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": 4}
    return sizes | {"intermediate_size": inner or 4 * hidden} | others


def _text(model, **settings):
    shapes = dict.fromkeys(("input_ids", "attention_mask"), (1, 128))
    return Architecture(model, {"vocab_size": 4000, "use_cache": False} | settings, shapes)


def _image(model, side=224, batch=1, is_convolutional=True, **settings):
    shapes = {"pixel_values": (batch, 3, side, side)}
    return Architecture(model, settings, shapes, is_convolutional)


def _patches(model, **settings):
    return _image(model, is_convolutional=False, **settings)


_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
_RELATIVE |= {"position_biased_input": False, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
_R18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
_REGNET = {"depths": [1, 3, 6, 6], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}
_REGNETX = {"depths": [2, 4, 10, 2], "hidden_sizes": [72, 168, 408, 912], "groups_width": 24}
# Groups of four channels, as in ResNeXt.
_NARROW = {"depths": [2, 2, 2, 2], "hidden_sizes": [128, 256, 512, 1024], "groups_width": 4}
_BACKBONE = {"model_type": "resnet", "out_indices": [2, 3, 4], "embedding_size": 16}
_BACKBONE |= {"depths": [1] * 4, "hidden_sizes": [32, 64, 128, 256]}
_DEFORMABLE = {"backbone_config": _BACKBONE, "encoder_layers": 2, "decoder_layers": 2}

ARCHITECTURES = {
    "albert": _text("AlbertModel", **_widths(768, 12)),
    "bert": _text("BertModel", **_widths(512, 8)),
    "bloom": _text("BloomModel", hidden_size=1024, n_head=16, n_layer=2),
    "clip-text": _text("CLIPTextModel", **_widths(512, 8, max_position_embeddings=128)),
    "convbert": _text("ConvBertModel", **_widths(256, 4, embedding_size=128)),
    "deberta": _text("DebertaV2Model", **_widths(384, 6, **_RELATIVE)),
    "distilbert": _text("DistilBertModel", n_layers=2),
    "gpt2": _text("GPT2Model", n_layer=2),
    "llama": _text("LlamaModel", **_widths(576, 9, 1536, num_key_value_heads=3)),
    "mobilebert": _text("MobileBertModel", num_hidden_layers=4),
    "modernbert": _text("ModernBertModel", **_widths(768, 12, 1152, pad_token_id=0)),
    "mpnet": _text("MPNetModel", num_hidden_layers=2),
    "t5": _text("T5EncoderModel", num_layers=4),
    "beit": _patches("BeitModel", **_widths(384, 6, use_relative_position_bias=True)),
    "segformer": _patches("SegformerForSemanticSegmentation", side=256),
    "swin": _patches("SwinModel", depths=[2, 2, 2, 2]),
    "vit": _patches("ViTModel", **_widths(384, 6)),
    "convnext": _image("ConvNextModel", depths=[2, 2, 2, 2]),
    "efficientnet": _image("EfficientNetModel", **_B0),
    "mobilenet-v1": _image("MobileNetV1Model"),
    "mobilenet-v2": _image("MobileNetV2Model"),
    "mobilenet-v2-batch": _image("MobileNetV2Model", batch=16),
    "mobilevit": _image("MobileViTModel", side=256),
    "poolformer": _image("PoolFormerModel", depths=[2, 2, 2, 2]),
    "regnet-x": _image("RegNetModel", layer_type="x", **_REGNETX),
    "regnet-y": _image("RegNetModel", **_REGNET),
    "regnet-narrow": _image("RegNetModel", layer_type="x", **_NARROW),
    "resnet": _image("ResNetModel", **_R18),
    "deformable-detr": _patches("DeformableDetrModel", side=256, **_DEFORMABLE),
    "wav2vec2": Architecture(
        "Wav2Vec2Model", {"num_hidden_layers": 2}, {"input_values": (1, 48_000)}
    ),
    "whisper": Architecture(
        "models.whisper.modeling_whisper.WhisperEncoder", {}, {"input_features": (1, 80, 3000)}
    ),
}


def feeds_of(name):
    random = np.random.default_rng(0)

    def feed(role, shape):
        if role == "attention_mask":
            return np.ones(shape, np.int64)
        if role == "input_ids":
            return random.integers(5, 4000, shape)
        return random.standard_normal(shape, np.float32)

    return {role: feed(role, shape) for role, shape in ARCHITECTURES[name].shapes.items()}


def module_of(name):
    """Returns a module that takes the feeds by position, and gives its main output."""
    import operator

    import torch
    import transformers

    architecture, examples = ARCHITECTURES[name], feeds_of(name)
    kind = operator.attrgetter(architecture.model)(transformers)

    class MainOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = kind(kind.config_class(**architecture.settings))

        def forward(self, *inputs):
            results = self.model(**dict(zip(examples, inputs, strict=True)))
            return results.get("last_hidden_state", results[0])

    torch.manual_seed(0)
    module = MainOutput().eval()
    with torch.no_grad():
        # No bias is 0 and no scale is 1, as after training, so no exporter can leave one out.
        for parameter in module.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        # Batch norms take the statistics of the example, so that no activation dies out.
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.fill_(0.5).add_(0.1 * torch.rand_like(layer.weight))
                layer.train().momentum = 1.0
        module(*map(torch.from_numpy, examples.values()))
    return module.eval()


def export(name, folder):
    import torch

    module, feeds = module_of(name), feeds_of(name)
    example = tuple(map(torch.from_numpy, feeds.values()))
    free = {0: "batch", 1: "tokens"} if "input_ids" in feeds else {0: "batch"}
    shapes = tuple(dict.fromkeys(free, torch.export.Dim.AUTO) for _ in feeds)
    settings = {
        "dynamo": {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False},
        "script": {"dynamic_axes": dict.fromkeys(feeds, free), "dynamo": False},
    }
    for exporter in EXPORTERS:
        partial = folder / f"{name}.partial"
        # With the default, attention is traced with other strides than the exporter then gives it.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            torch.onnx.export(module, example, partial, input_names=[*feeds], **settings[exporter])
        partial.replace(folder / f"{name}.{exporter}.onnx")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1]))
