"""This is the VM lab: its network, what is served on its internet, and the machines that are on."""

import dataclasses
import os
import shutil
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.support.machines import PATH, Box
from tests.support.metadata import metadata_service
from tests.support.parts import missing
from tests.support.s3 import running_s3, weed_program
from tests.support.vm.machine import CACHE, VirtualMachine
from tests.support.vm.network import INTERNET, LabNetwork, Plug

# A Python package index. The image's own apt sources name a mirror on the same server.
INDEX_URL = f"http://{INTERNET}/simple/"


class Lab:
    """The lab starts and ends the virtual machines, and the servers on its internet."""

    def __init__(self, folder, cleanup, round_trip_ms):
        self.folder, self._cleanup = folder, cleanup
        self.network = LabNetwork(folder, round_trip_ms)
        cleanup.callback(self.network.close)
        self.machines = {}  # All that were ever started, by name.
        self._places = {}  # Of those that are on: what closes it, and its metadata service's port.
        self.serve(*("busybox", "httpd", "-f", "-p", "127.0.0.1:80", "-h", CACHE / "public"))
        with self.network.internet.entered():
            self.s3_url = f"http://{INTERNET}:{cleanup.enter_context(running_s3(folder))}"
            self.address_url = cleanup.enter_context(_telling_callers_their_address())
        cleanup.callback(self._end_all)

    def serve(self, *command):
        """Run a server on the internet's loopback until the lab closes."""
        box = Box(self.network.internet, self.folder / "servers.log", *command)
        self._cleanup.callback(box.close)

    def start(self, name, user_data, hardware, metadata, *, private, public, openings, admin=None):
        """`metadata` answers this machine's calls to METADATA_URL, as for `metadata_service`."""
        machine = VirtualMachine(self.folder / "machines" / name, name, user_data, hardware)
        if admin:
            machine.add_administrator(admin)
        with ExitStack() as place:
            with self.network.internet.entered():
                url = place.enter_context(metadata_service(metadata))
            plug = Plug(private, public, frozenset(openings), int(url.rpartition(":")[2]))
            self.network.plug_in(machine.tap, plug)
            place.callback(self.network.unplug, machine.tap)
            machine.power_on(self.network.internet, private)
            place.callback(machine.cut_power)
            self.machines[name], self._places[name] = machine, (place.pop_all(), plug)
        return machine

    def admit(self, name, openings):
        """Set what the firewall lets through to a machine."""
        plug = dataclasses.replace(self._places[name][1], openings=frozenset(openings))
        self.network.plug_in(self.machines[name].tap, plug)

    def end(self, name):
        self._places.pop(name)[0].close()

    def names_in_use(self):
        return set(self._places)

    def _end_all(self):
        for name in self.names_in_use():
            self.end(name)


@contextmanager
def _telling_callers_their_address():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{self.client_address[0]}\n".encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{INTERNET}:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def running_lab(round_trip_ms=0):
    """`round_trip_ms` is the delay between home and everything else."""
    programs = ("qemu-system-x86_64", "nft", "bwrap", *(["wirefilter"] if round_trip_ms else []))
    has_programs = all(shutil.which(program, path=PATH) for program in programs) and weed_program()
    if os.geteuid() or not has_programs or not (CACHE / "edition").exists():
        missing("The VM lab (run `make programs`, and the tests as root)")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="burstlane-vm-")))
        folder.chmod(0o755)
        yield Lab(folder, cleanup, round_trip_ms)
