"""Exports a model of Hugging Face's with PyTorch: `python exporting.py NAME FOLDER`.

Only the benchmarks need this, and the `export` extra.
"""

import sys
from pathlib import Path

import torch
import transformers


class WithFlatCache(torch.nn.Module):
    """A decoder that takes and gives each layer's keys and values as tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True)
        layers = result.past_key_values.layers
        return result.logits, *(x for layer in layers for x in (layer.keys, layer.values))


def smollm2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    config = model.config
    parts = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in parts]
    tokens, mask, positions = (torch.ones(2, n, dtype=torch.int64) for n in (3, 8, 3))
    new, whole, old = {0: "batch", 1: "tokens"}, {0: "batch", 1: "total"}, {0: "batch", 2: "past"}
    torch.onnx.export(
        WithFlatCache(model).eval(),
        (tokens, mask, positions, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{part}" for part in parts],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=(new, whole, new, [old] * len(past)),
    )


def resnet50(path):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    with_batches(model, torch.zeros(2, 3, 224, 224), path, "pixel_values", "logits")


def whisper_encoder(path):
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    with_batches(model, torch.zeros(2, 80, 3000), path, "input_features", "last_hidden_state")


def with_batches(model, example, path, source, result):
    names = {"input_names": [source], "output_names": [result]}
    torch.onnx.export(model.eval(), (example,), path, dynamic_shapes=({0: "batch"},), **names)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    exporters = {"smollm2": smollm2, "resnet50": resnet50, "whisper-encoder": whisper_encoder}
    exporters[name](Path(folder, "model.onnx"))
