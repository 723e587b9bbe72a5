"""The ops: rules over arrays, each with its hand-derived backward pass."""
