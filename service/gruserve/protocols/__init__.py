"""Other servers' protobuf messages, in a pool of our own, so that their clients can be imported beside them.

After a change to a .proto file here, run `python -m tests.api.grpc.test_protocols` to write the descriptors again.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DESCRIPTORS = "descriptors.binpb"


@cache
def pool() -> Any:
    found = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((files(__name__) / DESCRIPTORS).read_bytes()).file:
        found.Add(file)
    return found


@cache
def message_type(name: str) -> Any:
    return message_factory.GetMessageClass(pool().FindMessageTypeByName(name))
