"""The socket for direct nodes' calls, and its folder, exist only once a link needs them."""

import asyncio
from types import SimpleNamespace

import pytest
from starlette.responses import PlainTextResponse
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from burstlane.direct import link
from burstlane.server.node_listener import THROUGH_A_LINK, NodeListener


@pytest.fixture
def folder_requests(monkeypatch):
    """Return a list that gains the private folder each time that it is asked for."""
    requests, private_folder = [], link.private_folder

    def recorded():
        requests.append(private_folder())
        return requests[-1]

    monkeypatch.setattr(link, "private_folder", recorded)
    return requests


def serve_during(work, home_socket):
    """Run the node listener beside a main server that ends when `work` does."""

    async def name_the_caller(scope, receive, send):
        await PlainTextResponse(scope["client"][0])(scope, receive, send)

    listener = NodeListener(name_the_caller, AutoHTTPProtocol, home_socket)
    asyncio.run(listener.serve_beside(SimpleNamespace(serve=lambda _: work()), None))


def test_a_server_with_no_link_makes_no_folder_and_shuts_down(folder_requests):
    home_socket = link.HomeSocket()
    serve_during(lambda: asyncio.sleep(0), home_socket)
    assert folder_requests == []
    assert home_socket.listener.cancelled()


def test_the_first_link_opens_the_socket_and_its_calls_are_answered(folder_requests):
    home_socket, replies = link.HomeSocket(), []

    async def call_as_two_nodes():
        for _ in range(2):
            path = await asyncio.to_thread(home_socket.open)
            reader, writer = await asyncio.open_unix_connection(path)
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            replies.append((await reader.read()).rpartition(b"\n")[2].decode())
            writer.close()

    serve_during(call_as_two_nodes, home_socket)
    assert replies == [THROUGH_A_LINK] * 2
    assert len(folder_requests) == 1
