"""Embeds a corpus on a Dask cluster. The executable travels as a pickle, user kernel and all.

Run it with `python examples/embed_on_dask.py model.onnx tokenizer.json [corpus.txt]`, with the
files of a sentence encoder such as Xenova/all-MiniLM-L6-v2. It needs the packages `distributed`
and `tokenizers`.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster
from tokenizers import Tokenizer

import thunkline as tl

BATCH = 4
CORPUS = [
    "The cat sleeps on the warm windowsill.",
    "Interest rates rose again this quarter.",
    "A kitten is napping in the sun.",
    "The compiler fuses neighbouring loops.",
    "Rain is expected over the weekend.",
    "The central bank made borrowing dearer.",
    "Bring an umbrella on Saturday.",
    "Optimisers merge adjacent passes over an array.",
]


@tl.kernel(outputs=lambda states, mask: tl.desc((states.shape[0], states.shape[2]), states.dtype))
def pool(states: Any, mask: Any, out: Any) -> None:
    """The direction of the sum of each text's tokens."""
    for text in range(len(out)):
        out[text] = 0
        for token in np.flatnonzero(mask[text]):
            out[text] += states[text, token]
        out[text] /= np.sqrt((out[text] ** 2).sum())


def embedder(model_path: Any) -> tl.Executable:
    model = tl.load(model_path)
    return tl.jit(lambda ids, mask: pool(model(ids, mask, np.zeros_like(ids)), mask), threads=1)


def batches(tokenizer_path: Any, texts: Sequence[str]) -> list[np.ndarray]:
    """The ids and the mask of each batch, padded to its longest text."""
    tokenizer, found = Tokenizer.from_file(str(tokenizer_path)).compile(), []
    for start in range(0, len(texts), BATCH):
        encoded = tokenizer.encode_batch(list(texts[start : start + BATCH]))
        lengths = [sum(text.attention_mask) for text in encoded]
        found.append(batch := np.zeros((2, len(encoded), max(lengths)), np.int64))
        for row, (text, length) in enumerate(zip(encoded, lengths, strict=True)):
            batch[0, row, :length], batch[1, row, :length] = text.ids[:length], 1
    return found


def embed_on(client: Client, embed: tl.Executable, work: Sequence[Any]) -> np.ndarray:
    # Sent once to each worker, which compiles it once, with kernels from its cache.
    shared = client.scatter(embed, broadcast=True, hash=False)
    results = [client.submit(tl.Executable.__call__, shared, *batch, pure=False) for batch in work]
    return np.concatenate(client.gather(results))


def main(arguments: list[str]) -> None:
    if len(arguments) not in (2, 3):
        sys.exit(__doc__)
    texts = Path(arguments[2]).read_text("utf-8").splitlines() if arguments[2:] else CORPUS
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        vectors = embed_on(client, embedder(arguments[0]), batches(arguments[1], texts))
    similarity = vectors[:8] @ vectors.T - 2 * np.eye(len(vectors[:8]), len(vectors))
    for text, nearest in zip(texts, similarity.argmax(axis=1), strict=False):
        print(f"{text}  ~  {texts[nearest]}")


if __name__ == "__main__":
    main(sys.argv[1:])
