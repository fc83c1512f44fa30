"""The size of numpy's ufunc buffer while a stack of groups is fitted or scored."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# To fill its buffer, numpy copies an operand that is broadcast along shorter rows. The default size
# of 8,192 elements makes it do so for most groups.
BUFFER_SIZE = 1024


@contextmanager
def shrink_ufunc_buffer() -> Iterator[None]:
    """Set the buffer to `BUFFER_SIZE` elements, in this thread only."""
    with np.errstate():  # This restores the size on exit.
        np.setbufsize(BUFFER_SIZE)
        yield
