"""The S3 requests that lib/store/s3 makes, and no others. A path is /SCHEME/BUCKET/KEY."""

import contextlib
import email.utils
import functools
import re
import secrets
import socketserver
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

from .bucket import Bucket
from .refusal import Refusal, refusal_of
from .upload import Upload

_PAGE_BYTES = 4 << 20

_Reply = tuple[int, dict[str, str], Any]  # the status, the headers and the body


def _element(name: str, **children: object) -> str:
    inner = "".join(f"<{tag}>{escape(str(value))}</{tag}>" for tag, value in children.items())
    return f"<{name}>{inner}</{name}>"


def _success(name: str, **children: object) -> _Reply:
    return 200, {}, _element(name, **children).encode()


def _list(bucket: Bucket, query: dict[str, str]) -> _Reply:
    after = unquote(query.get("continuation-token", ""))
    page, last, ending = bytearray(), "", ""
    for key, meta in bucket.list(query["prefix"], "delimiter" not in query, "max-keys" in query):
        if key <= after:
            continue
        if len(page) > _PAGE_BYTES:
            ending = "<IsTruncated>true</IsTruncated>"
            ending += f"<NextContinuationToken>{last}</NextContinuationToken>"
            break
        last = quote(key)
        if meta is None:
            page += _element("CommonPrefixes", Prefix=last).encode()
        else:
            modified = meta["last_modified"].isoformat()
            page += _element(
                "Contents", Key=last, Size=meta["size"], LastModified=modified
            ).encode()
    inner = f"<EncodingType>url</EncodingType>{page.decode()}{ending}"
    return 200, {}, f"<ListBucketResult>{inner}</ListBucketResult>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: "Server"

    def log_message(self, *_: Any) -> None:
        pass

    def _keep_waiting(self) -> None:
        self.send_response_only(102)
        self.end_headers()

    def _get(self, bucket: Bucket, key: str) -> _Reply:
        ends = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        span = (int(ends[1]), int(ends[2]) + 1) if ends else None
        meta, etag, content = bucket.get(key, span, self.headers["If-Match"])
        modified = email.utils.formatdate(meta["last_modified"].timestamp(), usegmt=True)
        headers = {"ETag": etag, "Last-Modified": modified}
        if span is None:
            return 200, headers, content
        headers["Content-Range"] = f"bytes {span[0]}-{span[0] + len(content) - 1}/{meta['size']}"
        return 206, headers, content

    def _go_on_with_upload(self, query: dict[str, str], body: bytes) -> _Reply:
        upload = self.server.uploads.get(query["uploadId"])
        if upload is None:
            raise Refusal(404, "NoSuchUpload", "the process that held the upload has ended")
        if self.command == "PUT":
            upload.add(int(query["partNumber"]), body, self._keep_waiting)
            return 200, {"ETag": "taken"}, b""
        if self.command == "POST":
            upload.complete(body.count(b"<Part>"), self._keep_waiting)
        else:
            upload.abort()
        self.server.uploads.pop(query["uploadId"], None)
        return _success("CompleteMultipartUploadResult")

    def _answer(self, body: bytes) -> _Reply:
        path, _, after = self.path.partition("?")
        query = dict(parse_qsl(after, keep_blank_values=True))
        scheme, name, key = unquote(path)[1:].split("/", 2)
        bucket = self.server.bucket(scheme, name)
        if "uploadId" in query:
            return self._go_on_with_upload(query, body)
        if "uploads" in query:
            own = secrets.token_hex(16)
            self.server.uploads[own] = bucket.begin_upload(key)
            return _success("InitiateMultipartUploadResult", UploadId=own)
        if self.command == "GET":
            return _list(bucket, query) if "list-type" in query else self._get(bucket, key)
        if self.command == "DELETE":
            bucket.delete(key)
            return 200, {}, b""
        if source := self.headers["x-amz-copy-source"]:
            bucket.copy(unquote(source).removeprefix(f"/{name}/"), key, self._keep_waiting)
            return _success("CopyObjectResult")
        is_new = "If-None-Match" in self.headers
        etag = bucket.put(key, body, is_new=is_new, etag=self.headers["If-Match"])
        return 200, {"ETag": etag}, b""

    def _serve(self) -> None:
        size = int(self.headers["Content-Length"] or 0)
        body = self.rfile.read(size)
        if len(body) != size:  # the library has given the request up
            self.close_connection = True
            return
        try:
            status, headers, content = self._answer(body)
        except Exception as error:
            refusal = refusal_of(error)
            status, headers = refusal.status, {}
            content = _element("Error", Code=refusal.code, Message=refusal.message).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = _serve  # noqa: N815


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, path: str) -> None:
        super().__init__(path, _Handler)
        self.bucket = functools.cache(Bucket)
        self.uploads: dict[str, Upload] = {}

    def abort_uploads(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self.uploads.popitem()[1].abort()
