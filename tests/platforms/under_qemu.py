"""The pytest plugin that `emulate.py` loads under qemu, to save time there.

An emulated LLVM would take most of the run, so this machine's own Python compiles for ARM instead. Both have the same
llvmlite, and so make the same object code.
"""

import os
import pickle
import subprocess
import sys
from unittest import mock

import llvmlite
import pytest
from llvmlite import binding

from netbuilder.runtime import native


def send(value, stream):
    pickle.dump(value, stream)
    stream.flush()


@pytest.fixture(scope="session", autouse=True)
def compile_on_host():
    emulated = native._object_code
    command = [os.environ["NETBUILDER_HOST_PYTHON"], "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        assert pickle.load(host.stdout) == llvmlite.__version__

        def object_code(module, symbol, target):
            if "asm sideeffect" in (text := str(module)):  # The host's llvmlite cannot read ARM's assembly.
                return emulated(module, symbol, target)
            send((text, symbol, target), host.stdin)
            return pickle.load(host.stdout)

        with mock.patch.object(native, "_object_code", object_code):
            yield


def serve():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    send(llvmlite.__version__, sys.stdout.buffer)
    while sys.stdin.buffer.peek():
        text, symbol, target = pickle.load(sys.stdin.buffer)
        send(native._object_code(binding.parse_assembly(text), symbol, target), sys.stdout.buffer)


if __name__ == "__main__":
    serve()
