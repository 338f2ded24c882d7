"""Our copies of other servers' messages. Run as a module, it writes their descriptors."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from tests.support.paths import ROOT

FOLDER = ROOT / "service/gruserve/protocols"


def compile_to(file):
    names = sorted(each.name for each in FOLDER.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", f"--descriptor_set_out={file}"]
    subprocess.run([*command, *names], cwd=FOLDER, check=True)


def own_files(file):
    files = descriptor_pb2.FileDescriptorSet.FromString(Path(file).read_bytes()).file
    return [each for each in files if not each.name.startswith("google/")]


def test_the_descriptors_are_those_of_the_sources(tmp_path):
    compile_to(tmp_path / "now")
    assert own_files(tmp_path / "now") == own_files(FOLDER / "descriptors.binpb")


@pytest.mark.tensorflow
def test_every_field_is_as_the_real_clients_have_it():
    import tritonclient.grpc  # noqa: F401
    from tensorflow_serving.apis import model_service_pb2, prediction_service_pb2  # noqa: F401

    from gruserve.protocols import pool

    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number
            if field.message_type:
                compare(field.message_type, other.message_type)

    files = map(pool().FindFileByName, ("triton.proto", "tfserving.proto"))
    methods = [method for file in files for service in file.services_by_name.values() for method in service.methods]
    assert len(methods) == 12
    for method in methods:
        real = descriptor_pool.Default().FindMethodByName(method.full_name)
        compare(method.input_type, real.input_type)
        compare(method.output_type, real.output_type)


if __name__ == "__main__":
    compile_to(FOLDER / "descriptors.binpb")
