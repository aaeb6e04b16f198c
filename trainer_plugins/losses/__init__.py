"""Per-token losses that take their inputs on any mix of devices."""

from ._elementwise import elementwise_loss
from ._logps import token_logps
from ._normalize import normalize_loss, total_weight
from ._weights import shift_labels, token_weights

__all__ = [
    "elementwise_loss",
    "normalize_loss",
    "shift_labels",
    "token_logps",
    "token_weights",
    "total_weight",
]
