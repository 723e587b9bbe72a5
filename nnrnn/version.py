"""The release number, which the package also has in a clone that is not installed."""

__version__ = "0.3.0"
