"""Checkpoints that restore into any layout, their export, and files from FairScale."""

from purescale.checkpoint.checking import check_folder
from purescale.checkpoint.exporting import export
from purescale.checkpoint.fairscale import read_fairscale_optimizer, read_fairscale_shards
from purescale.checkpoint.keeping import rollback
from purescale.checkpoint.restoring import contents, latest_step, restore
from purescale.checkpoint.saving import save

__all__ = [
    "check_folder",
    "contents",
    "export",
    "latest_step",
    "read_fairscale_optimizer",
    "read_fairscale_shards",
    "restore",
    "rollback",
    "save",
]
