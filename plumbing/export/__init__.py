"""A trained model to a plain transformers folder."""

from plumbing.export.saving import cli, save, save_checkpoint

__all__ = ["cli", "save", "save_checkpoint"]
