"""Sends each of requests.json to the node's end of its link, and prints the replies' statuses."""

import http.client
import json
import os
import sys
from pathlib import Path

statuses = {}
for method, target in json.loads(Path("requests.json").read_text()):
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=60)
    headers = {"Authorization": f"Bearer {os.environ['ADMIN_TOKEN']}"}
    connection.request(method, target, headers=headers | {"X-Forwarded-For": "127.0.0.1"})
    statuses[f"{method} {target}"] = connection.getresponse().status
    connection.close()
print(json.dumps(statuses))
