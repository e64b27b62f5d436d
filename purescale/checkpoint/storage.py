"""Where checkpoints lie: on a disk, or at an fsspec URL. The protocol above uses only what both offer."""

import errno
import io
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias, TypeVar, cast
from urllib.parse import unquote

import fsspec

from purescale import files

T = TypeVar("T")
Location: TypeAlias = str | os.PathLike[str]
REQUEST_BYTES = 1 << 24
"""The most that one request downloads."""
PARALLEL_REQUESTS = 16
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+.-]+)://(?:(?P<login>[^/]*:.*|[^/]*)@)?(?P<rest>[^?]*)(?P<query>.*)"
)
_ERRORS: dict[type, int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
}


class Damaged(ValueError):
    """A checkpoint's files are not as they were written, or cannot be read."""


@dataclass(frozen=True)
class Url:
    """A path in an fsspec file system, with those of `Path`'s methods that checkpoints use.

    Neither it nor its errors, which are all OSErrors, show the URL's credentials.
    """

    fs: Any = field(repr=False)
    path: str = field(repr=False)
    shown: str
    secrets: tuple[str, ...] = field(repr=False)

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}", shown=f"{self.shown}/{name}") if name else self

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0], shown=self.shown.rpartition("/")[0])

    @property
    def bucket(self) -> str:
        """Empty in a file system that has real folders."""
        return self.path.partition("/")[0]

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        with reported(self.shown, self.secrets):
            return getattr(self.fs, method)(self.path, *args, **options)

    def exists(self) -> bool:
        with suppress(FileNotFoundError):  # fsspec's own takes a failed request for a no.
            return bool(self.call("info"))
        return False

    def read_bytes(self) -> bytes:
        return cast(bytes, self.call("cat_file"))

    def write_bytes(self, data: bytes) -> None:
        self.call("pipe_file", data)

    def touch(self, exist_ok: bool = True) -> None:
        self.call("pipe_file", b"", mode="overwrite" if exist_ok else "create")

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self.call("rm_file")

    def rmdir(self) -> None:
        if not self.bucket:
            self.call("rmdir")

    def listdir(self) -> list[str]:
        try:
            found = self.call("ls", detail=True)
        except FileNotFoundError:
            self._require_bucket()
            raise
        if [(each["name"], each["type"]) for each in found] == [(self.path, "file")]:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), self.shown)
        paths = {each["name"].rstrip("/") for each in found} - {self.path}
        return [path.rpartition("/")[2] for path in paths]

    def _require_bucket(self) -> None:
        """A run whose bucket is misspelt must not start afresh. A user may be let into just one prefix."""
        with suppress(PermissionError):
            if self.bucket and not replace(self, path=self.bucket).exists():
                raise ValueError(f"{self} is in a bucket that does not exist: make {self.bucket!r}") from None


Place: TypeAlias = Path | Url


def locate(directory: Location) -> Place:
    """The place that a user named."""
    text = directory.whole if isinstance(directory, files.Censored) else os.fspath(directory)
    if not (url := _URL.fullmatch(text)) or "::" in url["rest"]:
        return files.local_path(text)
    scheme, login, rest, query = url.groups("")
    shown, (user, _, password) = f"{scheme}://{rest}".rstrip("/"), login.partition(":")
    secrets = tuple(form for x in (login, password, query[1:]) if x for form in (x, unquote(x)))
    options = {}
    if password and scheme in ("s3", "s3a"):  # s3fs would take them for a part of the bucket's name.
        text, options = shown + query, {"key": unquote(user), "secret": unquote(password)}
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        hint = ". That is pip install 'purescale[s3]'" * scheme.startswith("s3")
        raise ValueError(f"{shown} is a URL that cannot be opened: {error}{hint}") from None
    with reported(shown, secrets):
        fs, path = fsspec.core.url_to_fs(text, **options)
    if query or (login and f"{login}@" in path):
        raise ValueError(f"{shown} takes no credentials or query in its URL: give them in the environment")
    if "file" in ([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol):
        return Path(path)
    fs.dircache.use_listings_cache = False  # Other ranks change what it would remember.
    fs.dircache.clear()
    return Url(fs, path.rstrip("/"), shown, secrets)


@contextmanager
def reported(shown: str, secrets: Iterable[str]) -> Iterator[None]:
    """Each store's library has errors of its own, which may quote the URL."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        for secret in secrets:
            text = text.replace(secret, "...")
        raise OSError(_ERRORS.get(type(error), errno.EIO), text, shown) from None


def listdir(folder: Place) -> list[str]:
    return folder.listdir() if isinstance(folder, Url) else os.listdir(folder)


def names_in(folder: Place) -> list[str]:
    """None, if there is no such folder yet."""
    with suppress(FileNotFoundError):
        return listdir(folder)
    return []


def listings_below(folder: Place) -> dict[str, list[str]]:
    """The names in each of its folders, if one request tells of many. Any that is left out must be listed."""
    below: dict[str, list[str]] = {}
    for path in folder.call("find") if isinstance(folder, Url) and folder.bucket else ():
        outer, _, inner = path.removeprefix(f"{cast(Url, folder).path}/").partition("/")
        if inner:
            below.setdefault(outer, []).append(inner.partition("/")[0])
    return below


@contextmanager
def reading(path: Place) -> Iterator[None]:
    """Around reads of one of a checkpoint's files."""
    try:
        yield
    except FileNotFoundError:
        folder, link = path.parent, ""
        if isinstance(folder, Path) and folder.is_symlink():
            link = f" ({folder} is a link to {folder.readlink()})"
        raise Damaged(f"{path} is missing{link}") from None
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None


def size_of(path: Place) -> int:
    with reading(path):
        if isinstance(path, Path) and stat.S_ISREG((status := path.stat()).st_mode):
            return status.st_size
        if isinstance(path, Url) and (info := path.call("info"))["type"] == "file":
            return int(info["size"])
    raise Damaged(f"{path} is not a file")


def read_range(path: Place, start: int, length: int) -> bytes:
    with reading(path), byte_range(path, start, start + length) as file:
        return file.read(length)


def make_folder(path: Place) -> None:
    if isinstance(path, Path):
        for folder in [folder for folder in (path, *path.parents) if not folder.exists()][::-1]:
            folder.mkdir(exist_ok=True)
            files.sync_folder(folder.parent)
    elif not path.bucket:  # In a bucket there are no folders, and fsspec would make the bucket.
        path.call("makedirs", exist_ok=True)


def rename(source: Place, target: Any) -> None:
    """It replaces the target. In a bucket that appears first, and whole, so a kill may leave both."""
    if isinstance(source, Path):
        source.replace(target)
    elif type(source.fs).mv is not fsspec.AbstractFileSystem.mv:
        source.call("mv", target.path)
    else:  # That one does the same, but takes paths for patterns.
        source.call("cp_file", target.path)
        source.unlink(missing_ok=True)


def sync_folder(folder: Place) -> None:
    if isinstance(folder, Path):
        files.sync_folder(folder)


def for_each(folder: Place, work: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`work` in the folder for each item. A request mostly waits, so those overlap."""
    if isinstance(folder, Path):
        return list(map(work, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(work, items))


def durably(path: Place, *, existing: bool = False) -> AbstractContextManager[BinaryIO]:
    """A new file, or an existing one, that is stored for good when the block ends."""
    return _upload(path, existing) if isinstance(path, Url) else files.durably(path, existing=existing)


def written_whole(path: Place) -> AbstractContextManager[BinaryIO]:
    return _upload(path, False) if isinstance(path, Url) else files.written_whole(path)


def byte_range(path: Place, start: int, stop: int, ahead: int = REQUEST_BYTES) -> io.BufferedReader:
    """The file from `start` on, to be read no further than `stop`, in requests of `ahead` bytes."""
    if isinstance(path, Url):
        return io.BufferedReader(_RemoteFile(path, start, stop), min(max(stop - start, 1), ahead))
    (file := path.open("rb")).seek(start)
    return file


class _RemoteFile(io.RawIOBase):
    """Downloads bytes `position:stop` of a file, or writes to its `upload`."""

    def __init__(self, url: Url, position: int = 0, stop: int = 0, upload: Any = None) -> None:
        self._url, self._position, self._stop, self._upload = url, position, stop, upload

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._stop, self._position + len(buffer))
        data = self._url.call("cat_file", start=start, end=stop) if start < stop else b""
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        with reported(self._url.shown, self._url.secrets):
            self._upload.write(bytes(data))
        self._position += len(data)
        return len(data)


@contextmanager
def _upload(url: Url, existing: bool) -> Iterator[BinaryIO]:
    if existing:
        url.call("info")
    file = url.call("open", "wb")
    try:
        yield cast(BinaryIO, _RemoteFile(url, upload=file))
        with reported(url.shown, url.secrets):
            file.close()
    except BaseException:
        # Else fsspec would store what it has when the object is collected, after the save was cleared.
        with suppress(Exception):
            file.discard()
        with suppress(AttributeError):
            file.closed = True
        raise
