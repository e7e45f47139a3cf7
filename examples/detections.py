"""Turns a detector's raw predictions into a list of objects, whose length the data decide.

Run it with `python examples/detections.py`.
"""

from typing import Any

import numpy as np

import thunkline as tl


@tl.jit
def detect(predictions: Any, least_score: float, most_overlap: float) -> dict[str, Any]:
    """Each row of `predictions` is a box's centre and size, and then a logit for each class."""
    scores = tl.ops.sigmoid(predictions[:, 4:].max(axis=1))
    # From here on only the few confident rows are computed on.
    confident = np.flatnonzero(scores > least_score)
    rows, scores = predictions[confident], scores[confident]
    centres, halves, classes = rows[:, :2], rows[:, 2:4] / 2, rows[:, 4:].argmax(axis=1)
    boxes = np.concatenate([centres - halves, centres + halves], axis=1)
    # Moved apart, boxes of different classes cannot suppress each other.
    span = 2 * np.abs(predictions[:, :4]).sum(axis=1).max()
    kept = tl.ops.non_max_suppression(boxes + classes[:, None] * span, scores, most_overlap)
    return {"boxes": boxes[kept], "classes": classes[kept], "scores": scores[kept]}


def scene(objects: int, seed: int = 0) -> np.ndarray:
    """Predictions as a detector makes them: a few near each object, among many of nothing."""
    random = np.random.default_rng(seed)
    predictions = np.hstack([random.uniform(20, 600, (2000, 4)), random.normal(-6, 1, (2000, 5))])
    for number in range(objects):
        near = predictions[number * 7 : number * 7 + 7]
        near[:, :4] = random.normal([100 + 150 * number, 200, 80, 120], 2, (7, 4))
        near[:, 4 + number % 5] = random.normal(3, 0.5, 7)
    return random.permutation(predictions).astype(np.float32)


def main() -> None:
    for objects in 3, 0, 1:
        found = detect(scene(objects), 0.5, 0.45)
        print(f"{len(found['boxes'])} found")
        for box, label, score in zip(*found.values(), strict=True):
            print(f"  class {label}  score {score:.2f}  box {box.round()}")


if __name__ == "__main__":
    main()
