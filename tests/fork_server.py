"""Start Python processes by forking one that has already imported `gatepost.cli`, which saves a second of CPU each.

A forked process has its own arguments, environment, working directory and standard streams, and exits through the
interpreter's normal finalization. Its parent is a monitor process that reports the exit code.
"""

import asyncio
import atexit
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

PRELOADED_MODULES = ["gatepost.cli", "gatepost.gateway.config", "pydantic_settings", "tests.support", "uvloop"]
INITIAL_ENVIRONMENT = dict(os.environ)


def get_startup_variables(env):
    """Return the variables that are read at interpreter startup or at import, and so have no effect after a fork."""
    return {name: value for name, value in env.items() if name.startswith(("PYTHON", "PYDANTIC", "OTEL_", "LC_"))}


def can_fork(env, options):
    """Whether a fork is equivalent to `create_subprocess_exec(..., env=env, **options)` with three pipes."""
    return options.keys() <= {"cwd"} and get_startup_variables(env) == get_startup_variables(INITIAL_ENVIRONMENT)


class ForkedProcess:
    """The interface of `asyncio.subprocess.Process`."""

    def __init__(self, pid, stdin, stdout, stderr, monitor_output):
        self.pid, self.stdin, self.stdout, self.stderr = pid, stdin, stdout, stderr
        self.returncode = None
        self.exit_task = asyncio.create_task(self._read_exit_code(monitor_output))

    async def _read_exit_code(self, monitor_output):
        self.returncode = int(await monitor_output.readline())

    async def wait(self):
        await asyncio.shield(self.exit_task)
        return self.returncode

    async def communicate(self, input=None):
        if input:
            self.stdin.write(input)
        self.stdin.close()  # flushes the write buffer first
        output, errors, _ = await asyncio.gather(self.stdout.read(), self.stderr.read(), self.wait())
        return output, errors

    def send_signal(self, signal_number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def start_fork_server():
    """Return the control socket and the process, which exits when that socket is closed."""
    control_socket, server_socket = socket.socketpair()
    with server_socket:
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.fork_server", str(server_socket.fileno())],
            cwd=Path(__file__).parent.parent,
            env=INITIAL_ENVIRONMENT,
            pass_fds=[server_socket.fileno()],
            # Pipes, because the children inherit the `sys.stdin`, `sys.stdout` and `sys.stderr` objects.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    atexit.register(process.communicate)
    atexit.register(control_socket.close)
    return control_socket, process


@asynccontextmanager
async def fork_python(arguments, env, limit, cwd="."):
    """Run `python -m MODULE ...` or `python -c CODE ...`. `limit` is the buffer limit of the output streams."""
    loop, (control_socket, server_process) = asyncio.get_running_loop(), start_fork_server()
    with ExitStack() as stack:
        with ExitStack() as child_stack:
            child_descriptors, streams = [], []
            for mode in ("wb", "rb", "rb", "rb"):  # stdin, stdout, stderr, and the monitor's output
                own_end, child_end = os.pipe()[:: 1 if mode == "rb" else -1]
                child_stack.callback(os.close, child_end)
                child_descriptors.append(child_end)
                reader = asyncio.StreamReader(limit)
                connect_pipe = loop.connect_read_pipe if mode == "rb" else loop.connect_write_pipe
                transport, protocol = await connect_pipe(
                    lambda reader=reader: asyncio.StreamReaderProtocol(reader), os.fdopen(own_end, mode, 0)
                )
                stack.callback(transport.close)
                streams.append(reader if mode == "rb" else asyncio.StreamWriter(transport, protocol, reader, loop))
            request_socket, child_socket = map(child_stack.enter_context, socket.socketpair())
            with suppress(BrokenPipeError):  # reported below
                socket.send_fds(control_socket, [b"."], [*child_descriptors, child_socket.fileno()])
            request_socket.sendall(json.dumps([arguments, env, os.path.abspath(cwd)]).encode())
        pid_line = await streams[-1].readline()
        assert pid_line, f"The fork server exited:\n{server_process.communicate(timeout=10)[1].decode()}"
        child = ForkedProcess(int(pid_line), *streams)
        stack.callback(child.exit_task.cancel)
        yield child


def reap_monitors(*_):
    """Unlike `SIG_IGN`, this adds their CPU time to the total that `time` reports."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve_fork_requests(control_socket):
    """Return only in a child process, with the descriptors of its standard streams and of its request."""
    signal.signal(signal.SIGCHLD, reap_monitors)
    while descriptors := socket.recv_fds(control_socket, 1, 5)[1]:
        if os.fork() == 0:
            control_socket.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            monitor_descriptor = descriptors.pop(3)
            if (pid := os.fork()) == 0:
                os.close(monitor_descriptor)
                return descriptors
            try:
                for descriptor in descriptors:
                    os.close(descriptor)
                os.write(monitor_descriptor, b"%d\n" % pid)
                os.write(monitor_descriptor, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def run_child(descriptors):
    for standard_descriptor, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, standard_descriptor)
        os.close(descriptor)
    with open(descriptors[3], "rb") as request_file:
        (option, target, *arguments), env, cwd = json.load(request_file)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv, sys.path[0] = [option, *arguments], cwd
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


if __name__ == "__main__":
    gc.disable()
    for module_name in PRELOADED_MODULES:
        import_module(module_name)
    gc.collect()
    gc.freeze()  # a collection in a child would otherwise copy every page
    gc.enable()
    run_child(serve_fork_requests(socket.socket(fileno=int(sys.argv[1]))))
