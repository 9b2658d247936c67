"""Read TFRecord files of `tf.train.Example` messages, without TensorFlow.

A file is its records, end to end. A record is:

    length      uint64, little-endian
    checksum    uint32: the masked CRC-32C of the length's 8 bytes
    content     `length` bytes
    checksum    uint32: the masked CRC-32C of the content

Both checksums are verified. google-crc32c computes them, and protobuf parses the content.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any

from ...messages import InputError, import_extra

HEADER = struct.Struct("<8sI")
FOOTER = struct.Struct("<I")
MAX_RECORD_BYTES = (2 << 30) - 1  # protobuf's own limit on a message
COPY_AGAIN = "Copy or download the shard again."

# tf.train.Example, as a protobuf descriptor: a map from names to flat lists of bytes, floats or integers.
EXAMPLE_SCHEMA = """
name: "example.proto"
syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features" field { name: "feature" number: 1 type_name: "Pair" label: LABEL_REPEATED } }
message_type {
    name: "Pair"
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
}
message_type {
    name: "Feature"
    oneof_decl { name: "kind" }
    field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
    field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
    field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
}
message_type { name: "BytesList" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "FloatList" field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Int64List" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""


def masked_crc(content: bytes) -> int:
    """Return TensorFlow's checksum: the CRC-32C, rotated right by 15 bits, plus a constant."""
    crc = import_extra("google_crc32c", "google-crc32c", "reading RLDS").value(content)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + 0xA282EAD8) & 0xFFFFFFFF


def _read_length(file: IO[bytes]) -> int:
    """Read the header of the record at the file's position, and return the length of its content."""
    header = file.read(HEADER.size)
    if len(header) < HEADER.size:
        raise InputError(f"the shard is truncated, in the header of this record. {COPY_AGAIN}")
    length_bytes, checksum = HEADER.unpack(header)
    if masked_crc(length_bytes) != checksum:
        raise InputError(f"the record's length fails its checksum: it is damaged, or no TFRecord. {COPY_AGAIN}")
    return int.from_bytes(length_bytes, "little")


def record_offsets(path: Path) -> Iterator[int]:
    """Yield the byte at which each whole record starts. Only the headers are read.

    A damaged header or a truncated record raises an error, since no record after it can be found.
    """
    size = path.stat().st_size
    offset = 0
    with path.open("rb", buffering=0) as file:
        while offset < size:
            file.seek(offset)
            end = offset + HEADER.size + _read_length(file) + FOOTER.size
            if end > size:
                raise InputError(f"the shard is truncated: this record lacks {end - size:,} bytes. {COPY_AGAIN}")
            yield offset
            offset = end


def read_record(path: Path, offset: int) -> bytes:
    """Return the content of the record that starts at `offset`, which `record_offsets` gave."""
    with path.open("rb") as file:
        file.seek(offset)
        length = _read_length(file)
        if length > MAX_RECORD_BYTES:
            raise InputError(f"the record has {length:,} bytes, over the limit of 2 GiB. Split the episode.")
        content = file.read(length)
        footer = file.read(FOOTER.size)
    if footer != FOOTER.pack(masked_crc(content)):
        raise InputError(f"the record is damaged: its content fails its checksum. {COPY_AGAIN}")
    return content


@cache
def example_class() -> Any:
    """Return the protobuf class of an Example. It has a pool of its own, so that it can't clash with TensorFlow's."""
    import_extra("google.protobuf", "protobuf", "reading RLDS")
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(content: bytes) -> dict[str, Sequence[Any]]:
    """Return the flat list of bytes, floats or integers under each of an Example's names."""
    example = example_class().FromString(content)
    lists = {}
    for pair in example.features.feature:
        kind = pair.value.WhichOneof("kind")
        lists[pair.key] = getattr(pair.value, kind).value if kind else []
    return lists
