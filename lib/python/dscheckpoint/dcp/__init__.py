"""Storage and planners for torch.distributed.checkpoint. They write and read ordinary checkpoints,
which dscheckpoint.load() and the command line open too."""

from ._load import LoadPlanner, StorageReader
from ._save import SavePlanner, StorageWriter

__all__ = ["LoadPlanner", "SavePlanner", "StorageReader", "StorageWriter"]
