"""A hub on loopback with one gated model and one gated data set, which open to any of the given tokens."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GATED, HUGE, OPEN = "corp/gated", "corp/huge", "corp/open"
_COMMIT = "c" * 40
PAYROLL = b"text,label\n" + b"ada likes paris,people\nthe cat sat,animals\n" * 12
_DATA_SET = {"train.csv": PAYROLL}


@contextmanager
def fake_hub(folder, tokens, breaks_at=(), open_folder=None):
    """Gives its address, a list that grows by each request's path, and one for a status to fail with.

    While `breaks_at` holds a number, no file is served past that many bytes. `open_folder` is the model
    `OPEN`, which needs no token.
    """
    gated, public = (
        {file.name: file.read_bytes() for file in each.iterdir()} for each in (folder, open_folder or folder)
    )
    requests, outage = [], []

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_POST(self):
            """It is asked only which of some paths exist."""
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(self.answer(200, b"[]"))

        def do_HEAD(self):
            path = self.path.partition("?")[0]
            requests.append(path)
            if outage:
                return self.answer(outage[0], b"")
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            is_open = open_folder and OPEN in path
            files = public if is_open else gated
            if path.startswith("/api/models/"):
                name = path.removeprefix("/api/models/")
                scale = 10**6 if name == HUGE else 1
                siblings = [{"rfilename": each, "size": len(data) * scale} for each, data in files.items()]
                return self.answer(
                    200, json.dumps({"id": name, "sha": _COMMIT, "siblings": siblings}).encode()
                )
            if path.startswith("/api/datasets/"):
                tree = [
                    {"type": "file", "path": each, "size": len(data), "oid": "0"}
                    for each, data in _DATA_SET.items()
                ]
                about = {"id": GATED, "sha": _COMMIT}
                if "/tree/" in path and not path.endswith(_COMMIT):
                    return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
                return self.answer(200, json.dumps(tree if "/tree/" in path else about).encode())
            if token not in tokens and not is_open:
                # As a careless mirror might, it repeats what it was sent.
                said = {"X-Error-Code": "GatedRepo", "X-Error-Message": f"{token} is not allowed"}
                return self.answer(403, f"{token} is not allowed".encode(), said)
            data = (_DATA_SET if path.startswith("/datasets/") else files).get(path.rpartition("/")[2])
            if data is None:
                return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
            about = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": _COMMIT}
            if start := int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0]):
                requests.append(f"{path} from {start}")
                if breaks_at:
                    return self.answer(403, b"")
                about["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            return self.answer(206 if start else 200, data[start:], about)[: next(iter(breaks_at), None)]

        def answer(self, status, body, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{hub.server_port}", requests, outage
        hub.shutdown()
