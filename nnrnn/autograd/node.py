"""MOVING: old names, kept until their users import from `gradients.py` and `tape.py`."""

from .gradients import Array as Array
