"""A `python` command that starts at once, since importing torch and transformers takes longer than most tests.

A server imports them, and nothing of ours. The command hands it its arguments, folder, environment, streams and network
namespace, and a fork of the server runs with those. Signals go to the fork, and the command exits as the fork does.
"""

import json
import os
import signal
import socket
import sys

_LIBRARIES = """torch.distributed.run torch.distributed.fsdp torch.distributed.checkpoint torch._dynamo
transformers.models.llama.modeling_llama transformers.models.auto.tokenization_auto peft tyro pytest"""
_NETWORK = "/proc/self/ns/net"


def start(folder, under=(), environment=None):
    """Returns the command's path, and the server, which ends when its stdin closes. `under` are words before it."""
    import subprocess

    command = os.path.join(folder, "python")
    with open(command, "w") as file:
        file.write(f'#!/bin/sh\nexec "{sys.executable}" -S "{__file__}" "{command}" "$@"\n')
    os.chmod(command, 0o755)
    with socket.create_server(f"{command}.socket", family=socket.AF_UNIX) as listener:
        words = [*under, sys.executable, __file__, command, "--serve", str(listener.fileno())]
        options = dict(stdin=subprocess.PIPE, pass_fds=[listener.fileno()], process_group=0, env=environment)
        return command, subprocess.Popen(words, **options)


def _ask(command, words):
    server = socket.socket(socket.AF_UNIX)
    server.connect(f"{command}.socket")
    socket.send_fds(server, [b" "], [0, 1, 2, os.open(_NETWORK, os.O_RDONLY)])
    server.sendall(json.dumps([words, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    replies = server.makefile()
    child = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(child, number))
    code = int(replies.readline())
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _next_request(listener):
    """Returns in a new process for each request. Its parent waits for it, and kills it if the command is killed."""
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
            os._exit(0)
        client, _ = listener.accept()
        if not os.fork():
            break
        client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.close()
    descriptors, request = socket.recv_fds(client, 1, 4)[1], json.loads(client.makefile().readline())
    if not (child := os.fork()):
        client.close()
        return descriptors, *request
    try:
        client.sendall(b"%d\n" % child)
        if client in select.select([client, os.pidfd_open(child)], [], [])[0]:
            os.kill(child, signal.SIGKILL)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def _serve(command, listener):
    import ctypes
    import gc
    import importlib
    import runpy
    import site
    import tempfile

    for name in _LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()
    libraries = [path for path in sys.path if path.startswith((sys.base_prefix, sys.prefix, site.USER_BASE))]
    (*streams, network), words, folder, environment = _next_request(socket.socket(fileno=listener))

    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", 1 if words[0] == "-u" else -1, closefd=False)  # noqa: SIM115
    if os.fstat(network).st_ino != os.stat(_NETWORK).st_ino:
        assert ctypes.CDLL(None).setns(network, 0) == 0
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.executable, tempfile.tempdir = command, None
    sys.path[:] = [folder, *environment.get("PYTHONPATH", "").split(os.pathsep), *libraries]
    first, *others = words[words[0] == "-u" :]
    if first == "-c":
        sys.argv = [first, *others[1:]]
        exec(others[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = others
        runpy.run_module(others[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *others], os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[2] == "--serve":
        _serve(sys.argv[1], int(sys.argv[3]))
    else:
        _ask(sys.argv[1], sys.argv[2:])
