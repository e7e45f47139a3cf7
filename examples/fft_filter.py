"""Filters a long signal block by block in the frequency domain, by overlap and add.

Run it with `python examples/fft_filter.py`.
"""

import numpy as np

import thunkline as tl


@tl.jit(strict=True)
def low_pass(signal: np.ndarray, cutoff: float, width: int, block: int) -> np.ndarray:
    """Keeps the frequencies below `cutoff`, a fraction of the sampling rate, with `width` taps."""
    offsets = np.arange(width) - (width - 1) / 2
    taps = np.sinc(2 * cutoff * offsets) * np.cos(np.pi * offsets / width) ** 2
    size = block + width - 1
    response = np.fft.rfft(taps / taps.sum(), size)
    result = np.zeros(len(signal) + size)
    for start in range(0, len(signal), block):
        spectrum = np.fft.rfft(signal[start : start + block], size)
        result[start : start + size] += np.fft.irfft(spectrum * response, size)
    return result[width // 2 :][: len(signal)]


def main() -> None:
    time = np.arange(48_000) / 48_000
    tone, whistle = np.sin(2 * np.pi * 440 * time), np.sin(2 * np.pi * 9000 * time)
    for width in 63, 255:  # Only the first compiles.
        error = (low_pass(tone + whistle, 0.05, width, 1000) - tone)[width:-width]
        print(f"{width} taps: the tone is left, to within {np.abs(error).max():.0e}")


if __name__ == "__main__":
    main()
