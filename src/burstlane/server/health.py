"""This module answers health checks and names the other servers, ahead of the API itself."""

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from burstlane.server.installation import Installation
from burstlane.supervisor.network.calls import SERVERS_HEADER


class HealthMiddleware:
    """This middleware serves `/healthz` and `/readyz`, and lists the peers in each good reply."""

    def __init__(self, app: ASGIApp, installation: Installation) -> None:
        self._app, self._installation = app, installation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a health check, or pass the request on to the API."""
        leadership, path = self._installation.leadership, scope.get("path")
        if path in ("/healthz", "/readyz"):
            problem = "the loop is stuck" if self._installation.loop.stuck else None
            if path == "/readyz" and leadership and not leadership.in_touch:
                problem = problem or "the database does not answer"
            reply = PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)
            return await reply(scope, receive, send)
        if leadership is None:
            return await self._app(scope, receive, send)

        async def send_with_peers(message: Message) -> None:
            # A node may outlive the servers that it was told of at boot.
            if message["type"] == "http.response.start" and message["status"] == 200:
                urls = " ".join(url for url, _ in leadership.peers)
                message["headers"] = [*message["headers"], (SERVERS_HEADER.encode(), urls.encode())]
            await send(message)

        return await self._app(scope, receive, send_with_peers)
