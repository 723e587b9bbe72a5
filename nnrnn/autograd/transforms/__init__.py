"""Derivatives built on the tape: `grad`, forward mode, higher orders, and the guard against NaN."""
