"""Choose gloo's network interface. Its default follows the host name, which often resolves to 127.0.1.1."""

import ipaddress
import os
import socket
import sys
from contextlib import suppress

import psutil
from torch.distributed import Store


def gloo_settings(store: Store, rank: int, size: int) -> dict[str, str]:
    """The environment that points gloo at the interface to the other nodes. Every rank must call this."""
    own = _address_towards(os.environ.get("MASTER_ADDR", ""))
    store.set(f"address/{rank}", own)
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" or not own:
        return {}
    if _is_loopback(own):  # This is the master's node, so it takes the route to another.
        addresses = (store.get(f"address/{other}").decode() for other in range(size))
        if peer := next((each for each in addresses if each and not _is_loopback(each)), None):
            own = _address_towards(peer)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}


def _address_towards(host: str) -> str:
    """This machine's address on its route to `host`, or "" if it has none. Connecting by UDP sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else ():
            with suppress(OSError), socket.socket(family, kind) as route:
                route.connect(address)
                return route.getsockname()[0]
    return ""


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
