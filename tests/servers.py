"""Servers on loopback for the tests and benchmarks of object storage, and a proxy that injects faults."""

import base64
import hashlib
import http.client
import json
import logging
import os
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

KEY_ID, SECRET_KEY = "test-key-id-4711", "test-secret-key-0815"
FAULTS = ("500", "503", "dropped request", "dropped answer", "cut answer")


def s3_environment(endpoint):
    """Variables under which an S3 client uses this endpoint and the test keys, and looks nowhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # botocore would pause for seconds after an injected fault.
        "no_proxy": "127.0.0.1",
    }


def s3_client(endpoint):
    import boto3

    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET_KEY}
    return boto3.Session().client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


def objects(client, bucket, prefix=""):
    """The content of each object whose key begins with the prefix, by the rest of its key."""
    keys = (entry["Key"] for entry in client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ()))
    return {key.removeprefix(prefix): client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


@contextmanager
def moto_server():
    """Yield the address of a new S3 server."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


class Request(NamedTuple):
    method: str
    target: str  # the path and the query
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        length = int(self.headers["Content-Length"] or 0)
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        fault = self.server.fault_for(request) if len(request.body) == length else "dropped request"
        if fault and fault.isdigit():
            code = "AccessDenied" if fault == "403" else "InternalError"
            echo = f"{request.target} {request.headers['Authorization']}"  # Real servers quote credentials too.
            message = f"<Error><Code>{code}</Code><Message>{echo.replace('&', '&amp;')}</Message></Error>"
            status, headers, body = int(fault), {}, message.encode()
        elif fault != "dropped request":
            status, headers, body = self.server.answer(request)
        if fault not in ("dropped request", "dropped answer"):
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            body = b"" if request.method == "HEAD" else body
            self.server.log.append((request, len(body)))
            self.wfile.write(body[: len(body) // 2] if fault == "cut answer" else body)
        if fault and not fault.isdigit():
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def handle(self):
        with suppress(ConnectionError):  # The client was killed.
            super().handle()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Serves within a `with` block. `fault_for(request)` gives None, a status such as "403", or one of FAULTS."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault_for = lambda request: None
        self.log = []  # each answered request, with the size of its answer
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def bytes_sent(self, path):
        return sum(size for request, size in self.log if request.path == path)


class Proxy(Server):
    """Passes requests on to another server on loopback."""

    def __init__(self, upstream):
        super().__init__()
        self._port = urlsplit(upstream).port

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        connection.request(request.method, request.target, request.body, headers)
        with connection.getresponse() as response:
            headers = {name.title(): value for name, value in response.getheaders()}
            headers = {
                name: value for name, value in headers.items() if name not in ("Connection", "Transfer-Encoding")
            }
            answer = response.status, headers, response.read()
        connection.close()
        return answer


def _file_answer(request, content, has_ranges=True, has_etags=True):
    headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'} if has_etags else {}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")
    if not (wanted and has_ranges):
        return 200, headers, content
    start = int(wanted[1])
    piece = content[start : int(wanted[2] or len(content)) + 1]
    if not piece:
        return 416, {}, b""
    return 206, headers | {"Content-Range": f"bytes {start}-{start + len(piece) - 1}/{len(content)}"}, piece


class WebServer(Server):
    """Serves `files`, by their paths. A text in place of a file's bytes is the URL to redirect to."""

    def __init__(self):
        super().__init__()
        self.files = {}
        self.has_ranges = self.has_etags = True

    def answer(self, request):
        content = self.files.get(request.path)
        if content is None:
            return 404, {}, b""
        if isinstance(content, str):
            return 302, {"Location": content}, b""
        return _file_answer(request, content, self.has_ranges, self.has_etags)


class Hub(Server):
    """The requests of the Hugging Face Hub that its driver makes, for one dataset, `me/data`, which holds `files`."""

    def __init__(self):
        super().__init__()
        self.files = {}
        self.commits = []  # the files after each

    def answer(self, request):
        if name := re.fullmatch("/datasets/me/data/resolve/main/(.*)", request.path):
            return _file_answer(request, self.files[name[1]]) if name[1] in self.files else self._absent("Entry")
        route = re.fullmatch(r"/api/datasets/me/data(?:/([\w-]+)/main/?(.*))?", request.path)
        if not route:
            return self._absent("Repo")
        result = {"id": "me/data", "sha": "0" * 40}
        if route[1] == "tree":
            recursive = parse_qs(urlsplit(request.target).query).get("recursive", [""])[0].lower() == "true"
            result = self._tree(route[2], recursive)
            if route[2] and not result:
                return self._absent("Entry")
        elif route[1] == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            result = [entry for entry in self._tree("", True) if entry["path"] in paths]
        elif route[1] == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            result = {"files": [{"path": file["path"], **mode} for file in json.loads(request.body)["files"]]}
        elif route[1] == "commit":
            self._commit(map(json.loads, request.body.splitlines()))
            result = {"commitUrl": f"{self.url}/datasets/me/data/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {}, json.dumps(result).encode()

    def _absent(self, kind):
        return 404, {"X-Error-Code": f"{kind}NotFound"}, b""

    def _tree(self, folder, recursive):
        prefix, entries = f"{folder}/".lstrip("/"), {}
        for name, content in self.files.items():
            below = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for depth in range(1, len(below) + 1)[: None if recursive else 1]:
                path, kind = prefix + "/".join(below[:depth]), "file" if depth == len(below) else "directory"
                entries[path] = {
                    "path": path,
                    "type": kind,
                    "size": len(content),
                    "oid": hashlib.sha1(content).hexdigest(),
                }
        return list(entries.values())

    def _commit(self, operations):
        for operation in operations:
            if operation["key"] == "file":
                self.files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                self.files.pop(operation["value"]["path"], None)
        self.commits.append(dict(self.files))
