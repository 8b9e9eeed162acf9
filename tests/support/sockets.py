"""This is a client that sends just what a test says, and reads only when it is told to."""

import http.client
import json
import socket
from urllib.parse import urlsplit


def head(server, line, length=0, token=None):
    return (
        f"{line} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {token or server.token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    ).encode()


def sent(server, data):
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)
    connection.sendall(data)
    return connection


def refusal_on(connection):
    """Return the status and the message of the refusal on a connection."""
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read())["error"]
