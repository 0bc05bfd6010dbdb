"""sample.py's folder: the models that it compares, its progress, and the report that it ends with."""

from plumbing.compare.stages import Comparison
