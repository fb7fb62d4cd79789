"""The name under which the first pickles of converted models make their modules."""

from .modules import empty_converted as _blank

__all__ = ["_blank"]
