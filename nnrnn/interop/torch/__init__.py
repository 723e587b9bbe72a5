"""Copying modules and states to and from PyTorch, and running our modules inside its models."""
