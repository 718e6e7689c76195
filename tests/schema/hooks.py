"""Keeps generated calls from hanging or closing the node, and aims most of them at work that exists."""

import os
import zlib
from pathlib import Path

import requests
import schemathesis

URL = "http://127.0.0.1:7842"
CONTAINER = {"name": "main", "command": ["sh", "-c", "echo hello; exec cat"], "stdin": True}
session = requests.Session()
session.trust_env = False
live = {}


def authorization():
    # Read each time, since one of the calls rotates it.
    return {"Authorization": "Bearer " + Path(os.environ["WHARF_STATE_DIR"], "token").read_text().strip()}


def call(method, path, **options):
    reply = session.request(method, URL + path, headers=authorization(), **options)
    reply.raise_for_status()
    return reply.json()


def live_allocation():
    now = live and call("GET", f"/v1/allocations/{live['id']}")
    if not now or now["state"] != "active" or now["containers"][0]["state"] != "running":
        request = {"application": f"after-{live.get('id')}", "reusable": True, "containers": [CONTAINER]}
        live.update(call("POST", "/v1/allocations?wait=ready&timeout=5s", json=request))
    return live


@schemathesis.hook
def before_load_schema(context, raw_schema):
    """Random text is seldom a duration or a size. These values get past the parsers, and no reply holds their types."""
    schemas = raw_schema["components"]["schemas"]
    schemas["Span"]["enum"] = ["0s", "1ns", "30s", "1h 30m", "99years"]
    schemas["Size"]["enum"] = ["0", "1B", "256M", "1.5GiB", "4P"]
    schemas["ArraySpec"]["enum"] = ["0", "1-3", "1-500%8", "0-9:4,20%1", "18446744073709551615"]
    schemas["After"]["enum"] = ["1", "1:ended", "42:ready", "app-1", "main"]
    schemas["SignalRequest"]["properties"]["signal"]["enum"] = ["CONT", "sigwinch", "9", "64"]
    schemas["FileSpec"]["properties"]["source"]["enum"] = ["/etc/passwd", "/no/such/file", URL + "/healthz"]


@schemathesis.hook
def before_call(context, case, kwargs):
    case.headers.update(authorization())
    if isinstance(case.query, dict):
        if "wait" in case.query:
            case.query["timeout"] = "50ms"
        if str(case.query.get("follow")).lower() in ("true", "['true']", "[true]"):
            case.query["follow"] = False
    if "id" in (case.path_parameters or {}) and zlib.crc32(case.id.encode()) % 4:
        target = live_allocation()
        case.path_parameters["id"] = target["application" if case.path.startswith("/v1/applications") else "id"]
        if "name" in case.path_parameters:
            case.path_parameters["name"] = "main"


@schemathesis.hook
def after_call(context, case, response):
    if case.path == "/v1/drain":
        call("DELETE", "/v1/drain")
