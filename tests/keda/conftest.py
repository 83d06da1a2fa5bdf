import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stubs(tmp_path_factory):
    folder, proto = tmp_path_factory.mktemp("stubs"), Path(__file__).with_name("scaler.proto")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{proto.parent}", *outputs, proto], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return import_module(f"{proto.stem}_pb2"), import_module(f"{proto.stem}_pb2_grpc")
