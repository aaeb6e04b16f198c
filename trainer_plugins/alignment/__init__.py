"""Does a parallel run compute what one process computes?"""

from ._models import assert_models_aligned
from ._tensors import assert_aligned

__all__ = ["assert_aligned", "assert_models_aligned"]
