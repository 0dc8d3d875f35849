"""How `inferd run`, `dump run` and `profile` use an engine that takes pictures, sounds or the like.

A manifest names the `Task` of a plugin. It runs in the command's process, as a client.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput
from inferd.ipc.messages import ChannelName
from inferd.sdk.metadata import Metadata
from inferd.sdk.session import Session

__all__ = ["Input", "Result", "Task", "Wish"]


class Input(NamedTuple):
    """A file on the command line."""

    path: Path
    #: The array of a .npy file, or the bytes of a .raw or .pcm file. The task reads any other.
    contents: NDArray[Any] | bytes | None


class Wish(NamedTuple):
    """What the command's options ask for."""

    channel: ChannelName
    top_k: int | None  # the most results for one input


class Result(NamedTuple):
    """What an engine has found in one input."""

    fields: dict[str, Any]  # for `--json`, which adds "input"
    #: For `--draw`. It gives the contents of a file in the format of this path's suffix.
    draw: Callable[[Path], bytes] | None = None


class Task:
    """The commands' way to one plugin. Define `takes`, `run` and `show`."""

    #: Whether its results have a `draw`.
    draws: ClassVar[bool] = False

    def takes(self, path: Path) -> bool:
        """Whether this file is of its kind of input."""
        raise NotImplementedError

    def suits(self, metadata: Metadata, options: Mapping[str, Any]) -> int:
        """A bare model file gets the task with the highest number, of those that take its input."""
        return 1

    def run(self, session: Session, inputs: Iterable[Input], wish: Wish) -> Iterator[Result]:
        """One result for each input, as soon as it is there."""
        raise NotImplementedError

    def show(self, name: str, fields: Mapping[str, Any]) -> list[str]:
        """A result as lines for a person. `name` is its input's."""
        raise NotImplementedError

    def repeat(self, session: Session, given: Input | None) -> tuple[Callable[[], object], str]:
        """For a profile: a function that makes one request, and words for how the input is sent.

        With no input, the task makes one up.
        """
        raise InvalidInput(f"the task of {session.info.plugin} makes no requests for a profile")
