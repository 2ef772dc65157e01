"""Compressed streams and tar archives."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import zstandard

READ_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError),
    *(zipfile.BadZipFile, tarfile.TarError),
)


class _Zstandard(io.RawIOBase):
    """The library's own reader takes a file that was cut short for a whole one."""

    def __init__(self, packed: IO[bytes]) -> None:
        # Large dumps are written with `zstd --long=31`.
        self.packed, self.library = packed, zstandard.ZstdDecompressor(max_window_size=2**31)
        self.frame: Any = None
        self.unused, self.ready = b"", memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.ready:
            # A little at a time, since a kilobyte may stand for 32 MB.
            block, self.unused = self.unused or self.packed.read(1 << 10), b""
            if not block:
                if self.frame:
                    raise EOFError("it ends in the middle of a frame")
                return 0
            self.frame = self.frame or self.library.decompressobj()
            self.ready = memoryview(self.frame.decompress(block))
            if self.frame.eof:
                self.unused, self.frame = self.frame.unused_data, None
        count = min(len(buffer), len(self.ready))
        buffer[:count], self.ready = self.ready[:count], self.ready[count:]
        return count


def _open_zstandard(packed: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Zstandard(packed), 1 << 16)


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
    ".zstd": _open_zstandard,
}
# The short endings of compressed tar archives.
SHORT_FORMS = {".tgz": ".gz", ".tbz": ".bz2", ".tbz2": ".bz2", ".txz": ".xz", ".tzst": ".zst"}
