"""Storage and planners for torch.distributed.checkpoint. They write and read ordinary checkpoints,
which dscheckpoint.load() and the command line open too."""

import io

from . import _registry
from ._dcp_load import LoadPlanner, StorageReader
from ._dcp_save import SavePlanner, StorageWriter

__all__ = ["LoadPlanner", "SavePlanner", "StorageReader", "StorageWriter"]

# Code written for torch.distributed.checkpoint often wraps a value in one.
if _registry.for_class(io.BytesIO) is None:
    _registry.register(io.BytesIO, "io.BytesIO", encode=io.BytesIO.getvalue, decode=io.BytesIO)
