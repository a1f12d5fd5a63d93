"""A stand-in for Google Cloud Storage's XML API and for Azure Blob Storage, in memory.

It has what obstore asks of them, as their documentation describes it. Its one bucket is `models`.
"""

import base64
import email.utils
import hashlib
import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

PAGE = 100


class Blob(NamedTuple):
    content: bytes
    etag: str
    generation: str
    modified: float


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>It says no.</Message></Error>"


class Cloud:
    """`fault(method, key)` may return a reply to give in place of the real one. A PUT arrives with
    a flipped bit if `damages(key, body)` is true."""

    def __init__(self):
        self.blobs, self.parts, self.fault = {}, {}, lambda method, key: None
        self.damages = lambda key, body: False
        self._numbers, self._lock = itertools.count(1000), threading.Lock()
        cloud = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                size = int(self.headers["Content-Length"] or 0)
                body = self.rfile.read(size)
                if len(body) < size:
                    return
                status, headers, content = cloud.answer(self, body)
                content = content.encode() if isinstance(content, str) else content
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve  # noqa: N815

            def log_message(self, *_):
                pass

        ThreadingHTTPServer.request_queue_size = 128
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request, body):
        path, _, after = request.path.partition("?")
        query = dict(parse_qsl(after, keep_blank_values=True))
        bucket, _, key = unquote(path)[1:].partition("/")
        if reply := self.fault(request.command, key):
            return reply
        if bucket != "models":
            return error(404, self.no_bucket)
        if request.command == "PUT" and body and self.damages(key, body):
            body = body[:-1] + bytes([body[-1] ^ 1])
        with self._lock:
            if request.command in ("GET", "HEAD"):
                return self.get(key, request.headers) if key else self.list(query)
            return self.change(request.command, key, query, request.headers, body)

    def store(self, key, content, status):
        number = str(next(self._numbers))
        blob = self.blobs[key] = Blob(content, self.etag(content, number), number, time.time())
        return status, {"ETag": blob.etag, "x-goog-generation": number}, b""

    def get(self, key, headers):
        blob = self.blobs.get(key)
        if blob is None:
            return error(404, "NoSuchKey")
        if headers["If-Match"] not in (None, blob.etag):
            return error(412, "PreconditionFailed")
        facts = {
            "ETag": blob.etag,
            "x-goog-generation": blob.generation,
            "Last-Modified": email.utils.formatdate(blob.modified, usegmt=True),
        }
        if not headers["Range"]:
            return 200, facts, blob.content
        first, last = map(int, re.findall(r"\d+", headers["Range"]))
        if not (part := blob.content[first : last + 1]):
            return error(416, "InvalidRange")
        span = f"bytes {first}-{first + len(part) - 1}/{len(blob.content)}"
        return 206, facts | {"Content-Range": span}, part

    def page(self, query, after):
        """Its objects, its folders, and the token of the next page."""
        prefix, found = query.get("prefix", ""), set()
        for key in self.blobs:
            if key.startswith(prefix):
                end = key.find("/", len(prefix)) if "delimiter" in query else -1
                found.add((key, False) if end < 0 else (key[: end + 1], True))
        names = sorted(each for each in found if each[0] > after)
        objects = [(escape(name), self.blobs[name]) for name, folder in names[:PAGE] if not folder]
        folders = [escape(name) for name, folder in names[:PAGE] if folder]
        return objects, folders, escape(names[PAGE - 1][0]) if names[PAGE:] else ""


class Google(Cloud):
    url, no_bucket = "gs://models", "NoSuchBucket"

    def variables(self):
        account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
        account |= {"gcs_base_url": self.endpoint, "disable_oauth": True}
        return {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)}

    def etag(self, content, number):
        return f'"{hashlib.md5(content).hexdigest()}"'

    def list(self, query):
        objects, folders, token = self.page(query, query.get("continuation-token", ""))
        inner = "".join(
            f"<Contents><Key>{name}</Key><Size>{len(blob.content)}</Size><LastModified>"
            f"{time.strftime('%FT%T.000Z', time.gmtime(blob.modified))}</LastModified></Contents>"
            for name, blob in objects
        )
        inner += "".join(f"<CommonPrefixes><Prefix>{f}</Prefix></CommonPrefixes>" for f in folders)
        inner += token and f"<NextContinuationToken>{token}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{inner}</ListBucketResult>"

    def change(self, method, key, query, headers, body):
        if "uploads" in query:
            self.parts[key] = {}
            return 200, {}, "<Result><UploadId>1</UploadId></Result>"
        if "uploadId" in query:
            return self.go_on_with_upload(method, key, query, body)
        if method == "DELETE":
            return (204, {}, b"") if self.blobs.pop(key, None) else error(404, "NoSuchKey")
        generation = self.blobs[key].generation if key in self.blobs else "0"
        if headers["x-goog-if-generation-match"] not in (None, generation):
            return error(412, "PreconditionFailed")
        return self.store(key, body, 200)

    def go_on_with_upload(self, method, key, query, body):
        if key not in self.parts:
            return error(404, "NoSuchUpload")
        if method == "PUT":
            self.parts[key][query["partNumber"]] = body
            return 200, {"ETag": '"part"'}, b""
        parts = self.parts.pop(key)
        if method == "DELETE":
            return 204, {}, b""
        numbers = re.findall(r"<PartNumber>(\d+)", body.decode())
        facts = self.store(key, b"".join(parts[each] for each in numbers), 200)[1]
        return 200, facts, f"<Result><ETag>{facts['ETag']}</ETag></Result>"


class Azure(Cloud):
    url, no_bucket = "az://models", "ContainerNotFound"

    def variables(self):
        return {
            "AZURE_STORAGE_ACCOUNT_NAME": "tests",
            "AZURE_STORAGE_SAS_KEY": f"sv=1&sig={base64.b32encode(b'the secret').decode()}",
            "AZURE_STORAGE_ENDPOINT": self.endpoint,
            "AZURE_ALLOW_HTTP": "true",
        }

    def etag(self, content, number):
        return f'"0x{number}"'

    def list(self, query):
        objects, folders, token = self.page(query, query.get("marker", ""))
        inner = "".join(
            f"<Blob><Name>{name}</Name><Properties><Content-Length>{len(blob.content)}"
            "</Content-Length><Content-Type>x</Content-Type><Last-Modified>"
            f"{email.utils.formatdate(blob.modified, usegmt=True)}</Last-Modified></Properties>"
            "</Blob>"
            for name, blob in objects
        )
        inner += "".join(f"<BlobPrefix><Name>{each}</Name></BlobPrefix>" for each in folders)
        inner = f"<Prefix>{escape(query.get('prefix', ''))}</Prefix><Blobs>{inner}</Blobs>"
        return 200, {}, f"<Results>{inner}<NextMarker>{token}</NextMarker></Results>"

    def change(self, method, key, query, headers, body):
        if query.get("comp") == "batch":
            return self.delete_in_batch(body.decode())
        if method == "DELETE":
            return (202, {}, b"") if self.blobs.pop(key, None) else error(404, "BlobNotFound")
        if query.get("comp") == "block":  # Azure itself drops those that are never committed
            self.parts.setdefault(key, {})[query["blockid"]] = body
            return 201, {}, b""
        if query.get("comp") == "blocklist":
            parts = self.parts.pop(key)
            body = b"".join(parts[i] for i in re.findall(r"<Uncommitted>([^<]+)", body.decode()))
        if headers["If-None-Match"] and key in self.blobs:
            return error(409, "BlobAlreadyExists")
        if headers["If-Match"] not in (None, key in self.blobs and self.blobs[key].etag):
            return error(412, "ConditionNotMet")
        return self.store(key, body, 201)

    def delete_in_batch(self, requests):
        reply = ""
        for number, key in enumerate(re.findall(r"DELETE /models/([^ ?]+)", requests)):
            status = "202 Accepted" if self.blobs.pop(unquote(key), None) else "404 Not Found"
            reply += f"--part\r\nContent-Type: application/http\r\nContent-ID: {number}\r\n\r\n"
            reply += f"HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n"
        return 202, {"Content-Type": "multipart/mixed; boundary=part"}, reply + "--part--\r\n"
