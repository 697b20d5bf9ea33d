"""The `message` of a traced solve."""

from typing import Any

import numpy as np

from ..._api.solution import describe as describe
from ..._core.kinds import is_traced
from ..._core.results import code_of
from ..._driver.positivity import NEGATIVE
from ..result import OdeResult, message_of


def messages_of(result: OdeResult) -> Any:
    """Those of a batch are nested lists."""
    details = code_of(result["result"]), result["t_reached"]
    if is_traced(*details):
        return "The solve is being traced: test `success`, or read `message` outside the transform."
    (code, t), negative = np.broadcast_arrays(*details), result.get(NEGATIVE)
    texts = [message_of(code[i], t[i], None if negative is None else negative[i]) for i in np.ndindex(code.shape)]
    return np.array(texts, dtype=object).reshape(code.shape).tolist()
