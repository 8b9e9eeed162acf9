"""The shapes of the HTTP API's replies, which the server, the client and the dashboard share."""
