"""Restrict the rendezvous of processes that torch or Lightning start to the loopback interface."""

import socket
from contextlib import contextmanager

from torch.distributed import TCPStore

from benchmarks.processes import LOOPBACK_INTERFACE


@contextmanager
def start_rendezvous():
    """Start a TCPStore on 127.0.0.1, and yield the environment variables that select it.

    The store that rank 0 would start by default listens on all interfaces.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    yield {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(port),
        # With this variable, rank 0 connects to the existing store instead of starting one.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        # These variables bind the sockets of the collectives to the loopback interface.
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    }
