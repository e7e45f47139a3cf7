"""`Stateful`: the interface of a model that keeps its state between calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...descriptors import Port

if TYPE_CHECKING:
    from ..reports.explanation import Explanation


class Stateful(ABC):
    """A model with a state of its own, such as a key-value cache.

    `Executable.stateful` makes one. All those of one model share its weights, compiled code and
    working memory. Calls of one object from several threads take turns. A pickle holds the state.

    Examples
    --------
    >>> chat = tl.load("decoder.onnx").stateful()  # doctest: +SKIP
    >>> logits = chat.run({"input_ids": np.array([[1, 15]])})["logits"]  # doctest: +SKIP
    >>> chat.reset()  # doctest: +SKIP
    """

    @property
    @abstractmethod
    def inputs(self) -> tuple[Port, ...]:
        """The model's inputs that are not part of the state."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[Port, ...]:
        """The model's outputs that are not part of the state."""

    @property
    @abstractmethod
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state, by input name. Before the first call, what `reset` was given."""

    @abstractmethod
    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Starts again from an empty state, or from a copy of a given one.

        Parameters
        ----------
        state : dict, optional
            Arrays by input name. The next call makes zeros for the tensors that it lacks.

        Raises
        ------
        InputError
            If a name is not one of the state's, or an array does not fit its input.
        """

    @abstractmethod
    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Runs the model once, and advances the state.

        Parameters
        ----------
        feeds : dict
            An array in host memory for each of `inputs`, by name.

        Returns
        -------
        dict
            An array for each of `outputs`, by name.

        Raises
        ------
        InputError
            If a feed is missing, or fits neither its input nor the state.
        ThunklineError
            If an earlier call failed while it was overwriting the state. Call `reset`.
        """

    @abstractmethod
    def explain(self, feeds: Mapping[str, Any]) -> Explanation:
        """Reports the tasks and copies of `run(feeds)` with the present state. Nothing runs.

        Parameters
        ----------
        feeds : dict
            An array for each of `inputs`, by name.

        Returns
        -------
        Explanation
        """
