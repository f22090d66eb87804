"""A real Mooncake master, and peers that lend it memory. Use them inside `loopback_only`."""

import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from ..support import ROOT, eventually

PORT = 50051
ADDRESS = f"127.0.0.1:{PORT}"
PEER = """from kvstore.tiers.cluster import join
store = join({!r}, {}, "127.0.0.1", "tcp")
print("up")
input()"""


def listening():
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", PORT))


class Mooncake:
    def __init__(self, *options):
        self.options, self.master, self.children = options, None, []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        for child in self.children:
            self.kill(child)

    def start(self):
        program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
        self.master = self.spawn(program, "--rpc_address=127.0.0.1", *self.options)
        eventually(listening, 60)

    def peer(self, memory=2**26):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        peer = self.spawn(sys.executable, "-uc", PEER.format(ADDRESS, memory), **pipes)
        assert b"up\n" in iter(peer.stdout.readline, b""), "the peer did not start"
        return peer

    def spawn(self, *command, **pipes):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.children.append(subprocess.Popen(command, cwd=ROOT, **quiet | pipes))
        return self.children[-1]

    @staticmethod
    def kill(child):
        child.kill()
        child.__exit__(None, None, None)
