"""A trained model to a plain transformers folder."""

from plumbing.export.saving import cli, save, save_checkpoint
