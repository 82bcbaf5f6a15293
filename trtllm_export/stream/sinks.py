"""The seam for writing: where the bytes of one weight file go."""

from trtllm_export.storage.reading import Array


class Sink:
    """This base drops what it is given, for when only the checksum is wanted."""

    is_sequential = False  # it takes its bytes in order, from one thread
    least_memory = 0  # bytes that it must hold while it is written

    def start(self, memory: int) -> None:
        """Called before the first write to a sequential sink, with the bytes that it may hold."""

    def write(self, offset: int, block: bytes | Array) -> None:
        """Unless it is sequential, in any order and from any thread."""

    def finish(self, crc: int) -> None:
        """Every byte is written, and the source has passed its checks."""

    def close(self) -> None:
        """Called whether or not it was finished."""
