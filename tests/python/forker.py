# SPDX-License-Identifier: MIT
"""Gives tests a process of their own without importing PyTorch each time, which takes seconds.

A server imports PyTorch and nothing of libpinned, and forks for each test. The child ends as any
interpreter does, so a crash at exit still fails its test.
"""

import atexit
import gc
import json
import os
import subprocess
import sys
import tempfile

SERVERS_KEPT = 4
# One for each set of environment variables, since libraries read those as they load. The most
# recently used one comes last.
servers = {}


def server_stop(server):
    # Closing its input is not enough: a process that a test forked may hold that pipe open.
    server.kill()
    server.wait()
    server.stdin.close()
    server.stdout.close()


@atexit.register
def servers_stop():
    while servers:
        server_stop(servers.popitem()[1])


def run(code, env):
    """Returns the exit status and the output of `code`."""
    env = {name: value for name, value in env.items() if name != "PYTEST_CURRENT_TEST"}
    key = frozenset(env.items())
    server = servers.pop(key, None) or subprocess.Popen(
        [sys.executable, "-X", "faulthandler", __file__],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    with tempfile.NamedTemporaryFile("r", errors="replace") as output:
        print(json.dumps([code, os.getcwd(), output.name]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        servers[key] = server
        if len(servers) > SERVERS_KEPT:
            server_stop(servers.pop(next(iter(servers))))
        return status, output.read()


def serve():
    """Returns only in a child, with the code that it is to run."""
    import pytest  # noqa: F401
    import torch  # noqa: F401

    gc.freeze()  # or each child's collections would copy all of PyTorch's objects
    for request in sys.stdin:
        code, folder, output = json.loads(request)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        with open(os.devnull) as nothing, open(output, "a") as file:
            for source, target in ((nothing, 0), (file, 1), (file, 2)):
                os.dup2(source.fileno(), target)
        os.chdir(folder)
        return code
    os._exit(0)


if __name__ == "__main__":
    exec(serve(), {})
