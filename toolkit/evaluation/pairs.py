"""What every kind of answer is judged from."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from toolkit.tokens import Array


@dataclass(frozen=True)
class Pairs:
    """Each row's gold and predicted answer. A subclass's other arrays have an entry for each row too."""

    gold: Array
    predicted: Array

    def among(self, rows: Array) -> Self:
        return replace(self, **{name: own[rows] for name, own in vars(self).items() if isinstance(own, np.ndarray)})

    @property
    def right(self) -> Array:
        return self.gold == self.predicted
