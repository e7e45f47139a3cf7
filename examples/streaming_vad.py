"""Finds speech in a stream of audio: a filter and Silero VAD are one native call for each chunk.

Run it with `python examples/streaming_vad.py silero_vad.onnx [speech.wav]`. The model is in the
silero-vad package. The audio is 16-bit mono at 16 kHz; without a file, it is hum and noise.
"""

import sys
import wave
from collections.abc import Callable
from typing import Any

import numpy as np

import thunkline as tl

RATE, CHUNK = 16_000, 512
# The model wants the end of the last chunk before each new one.
CONTEXT = 64


@tl.kernel(outputs=lambda samples, pole, memory: tl.like(samples), inplace="memory")
def high_pass(samples: Any, pole: float, memory: Any, out: Any) -> None:
    """Removes offset and hum. `memory` holds the last input and output."""
    for i in range(samples.size):
        out[i] = pole * (memory[1] + samples[i] - memory[0])
        memory[0], memory[1] = samples[i], out[i]


def listener(model_path: Any, cutoff: float = 100.0) -> Callable[[np.ndarray], float]:
    """A function from each chunk of int16 samples to the probability that it holds speech."""
    model, pole = tl.load(model_path), 1 / (1 + 2 * np.pi * cutoff / RATE)

    @tl.jit
    def listen(chunk: Any, memory: Any, context: Any, state: Any) -> Any:
        filtered = high_pass(chunk.astype(np.float32) / 32768, pole, memory)
        window = np.concatenate([context, filtered])[None]
        probability, state[...] = model(input=window, state=state, sr=RATE)
        context[:] = filtered[-CONTEXT:]
        return probability[0, 0]

    kept = [np.zeros(shape, np.float32) for shape in (2, CONTEXT, (2, 1, 128))]
    return lambda chunk: float(listen(chunk, *kept))


def hum_and_noise(seconds: float) -> np.ndarray:
    times = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(0).standard_normal(times.size)
    return (2000 + 4000 * np.sin(2 * np.pi * 50 * times) + 100 * noise).astype(np.int16)


def read_wave(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            sys.exit(f"{path}: expected 16-bit mono audio at {RATE} Hz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


def main(arguments: list[str]) -> None:
    if len(arguments) not in (1, 2):
        sys.exit(__doc__)
    listen = listener(arguments[0])
    audio = read_wave(arguments[1]) if arguments[1:] else hum_and_noise(2)
    chunks = audio[: audio.size // CHUNK * CHUNK].reshape(-1, CHUNK)
    marks = "".join("#" if listen(chunk) > 0.5 else "." for chunk in chunks)
    print(f"{marks}\nspeech in {marks.count('#')} of {len(marks)} chunks")


if __name__ == "__main__":
    main(sys.argv[1:])
