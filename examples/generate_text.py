"""Generates text with a decoder, whose key-value cache stays in place from token to token.

The model takes `input_ids`, a cache named `past*`, and perhaps `attention_mask` and `position_ids`.
It gives `logits` and the next cache, named `present*`. Each token is the likeliest one.
The script needs the package `tokenizers`.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

import thunkline as tl


def generate(model: tl.Executable, prompt: Sequence[int]) -> Iterator[int]:
    """The tokens that follow `prompt`. Any number of texts may share one model."""
    decoder, tokens, total = model.stateful(), list(prompt), 0
    ports = decoder.inputs
    while True:
        total += len(tokens)
        feeds = {
            "input_ids": tokens,
            "attention_mask": np.ones(total, np.int64),
            "position_ids": np.arange(total - len(tokens), total),
        }
        outputs = decoder.run({x.name: np.asarray(feeds[x.name], x.dtype)[None] for x in ports})
        tokens = [int(outputs["logits"][0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the decoder's ONNX file")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
    if not (prompt := list(tokenizer.encode(arguments.prompt).ids)):
        parser.error("the prompt is empty")
    # Such as the end of the text, or of a turn in a chat.
    special = {number for number, token in tokenizer.added_tokens.items() if token.special}
    stream = tokenizer.decode_stream(prompt)
    print(arguments.prompt, end="", flush=True)
    for token in itertools.islice(generate(tl.load(arguments.model), prompt), arguments.tokens):
        if token in special:
            break
        print(stream.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
