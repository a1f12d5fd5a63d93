"""The parts that a resume needs, and the check that user code has left them usable."""

import contextlib
import fnmatch
import json
import sys
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from ... import _native
from ..._errors import Error, ExistsError, UsageError
from ..._loading.reader import Reader
from ..._options import IoOptions
from .folders import is_ours, is_placeholder


class Part(NamedTuple):
    """Something that the framework loads from a file whose path matches one of `patterns`."""

    description: str
    patterns: tuple[str, ...]
    advice: str = "Leave that file under the name that the framework gives it"

    def is_among(self, names: Iterable[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, each) for name in names for each in self.patterns)


_ADAPTER = Part("an adapter", ("adapter_model.safetensors", "adapter_model.bin"))
_WHOLE_MODEL = Part("a model", ("model.safetensors*", "pytorch_model.bin*"))


def refuse_unusable(target: Path, files: Mapping[str, Any], parts: Collection[Part]) -> None:
    """Raises UsageError unless a checkpoint of these files would resume. Real files are given as
    Paths, and only their structure is examined."""

    def refusal(problem: str) -> UsageError:
        return UsageError(
            f"{target} would not resume after what a hook, a callback or a subclass has done to "
            f"it: {problem}"
        )

    for part in parts:
        if not part.is_among(files):
            raise refusal(f"it lacks {part.description} ({part.patterns[0]}). {part.advice}")
    for name, path in files.items():
        if not isinstance(path, Path):
            continue
        if is_placeholder(path) and not any(map(is_ours, path.parents[: name.count("/")])):
            raise refusal(
                f"{name} is a copy of a placeholder file, and holds no data. Read the original "
                "with torch.load, and write the result with torch.save"
            )
        is_needed = any(part.is_among([name]) for part in parts)
        if is_needed and path.is_file() and (problem := _malformation(path, name, files)):
            raise refusal(f"{name} {problem}. Write it whole, or leave it as it is")


def refuse_shadowed(target: Path, names: Collection[str], io: IoOptions | None) -> None:
    """Raises ExistsError if a loader could prefer older weights in `target` to those in `names`.
    The commit would refuse them too, but only in the background."""
    leaving: list[str] = []
    if is_ours(target):
        with contextlib.suppress(Error):  # the commit removes the old checkpoint's own files
            leaving = list(Reader(target, io).files)
    _native.check_no_rival_weights(target, list(names), leaving)
    # A resume takes a whole model in preference to an adapter.
    if _ADAPTER.is_among(names) and not _WHOLE_MODEL.is_among(names) and target.is_dir():
        for path in sorted(target.iterdir()):
            if path.name not in leaving and _WHOLE_MODEL.is_among([path.name]):
                raise ExistsError(
                    f"a resume would load the older {path} in place of the new adapter. Remove "
                    "that file, or save to another folder"
                )


def _malformation(path: Path, name: str, names: Collection[str]) -> str | None:
    try:
        if name.endswith(".safetensors"):
            with safetensors.safe_open(path, "pt"):
                return None
        if name.endswith(".json"):
            content = json.loads(path.read_bytes())
            if name == "trainer_state.json":  # Trainer takes no key but its own
                sys.modules["transformers"].TrainerState(**content)
            shards = content["weight_map"].values() if name.endswith(".index.json") else ()
            missing = sorted(set(shards) - set(names))
            return f"lists {missing[0]}, which is missing" if missing else None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        return f"is malformed ({error})"
    if name.endswith((".pt", ".pth", ".bin", ".pkl")) and not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            if file.read(1) != b"\x80":  # torch's older format starts as a pickle does
                return "is not a file that torch.save has written"
    return None
