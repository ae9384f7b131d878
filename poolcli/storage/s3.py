"""Reads, lists and writes objects in S3, with signed requests."""

import base64
import hashlib
import hmac
import math
import os
import re
import time
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import batched, chain
from urllib.parse import quote, unquote_plus, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from poolcli.errors import PoolError
from poolcli.storage.http import HttpStore, make_remote_state
from poolcli.storage.paths import Url, is_http_url, join_path, split_origin
from poolcli.storage.store import FileState, FileUnavailable, Pieces, SyncPolicy
from poolcli.storage.transport import Request, Response, TransientError, describe_status, send_request

_ALGORITHM = "AWS4-HMAC-SHA256"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}

# The limits of the S3 API.
MAX_SINGLE_REQUEST_BYTES = 5 * 2**30  # of one upload or copy
MIN_PART_BYTES = 5 * 2**20
MAX_PART_COUNT = 10_000
_MAX_DELETED_KEYS = 1000

COPIED_PART_BYTES = 2**28
_DIRECTORY_MARKER_SUFFIXES = ("/", "_$folder$")
_XML_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
_MAX_ERROR_BYTES = 2**14
_TRANSIENT_ERROR_CODES = ("RequestTimeout", "OperationAborted", "IncompleteBody")  # their statuses are 400 and 409


def split_s3_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key of an `s3://` URL."""
    origin, key = split_origin(url)
    return origin.partition("://")[2], key.strip("/")


def encode_object_path(url: str) -> str:
    """Return the percent-encoded `/BUCKET/KEY` of an `s3://` URL."""
    bucket, key = split_s3_url(url)
    if not {".", ".."}.isdisjoint([bucket, *key.split("/")]):  # HTTP would resolve them to another key
        raise PoolError("an S3 key with a . or .. segment is not supported; remove the segment")
    return quote(f"/{bucket}/{key}".rstrip("/"), errors="surrogateescape")


def _get_region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


def _get_endpoint() -> Url:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and not is_http_url(endpoint):
        raise PoolError("AWS_ENDPOINT_URL must start with https:// or http://")
    return Url.from_text(endpoint or f"https://s3.{_get_region()}.amazonaws.com")


def make_s3_request(
    method: str, url: str, parameters: Mapping[str, str], headers: Mapping[str, str], body: bytes | None = None
) -> Request:
    """Return the path-style request for the `s3://` URL, with the query `parameters`.

    It is signed with the keys in the environment, and anonymous without them. No other source of keys is used.
    """
    http_url = Url(_get_endpoint().rstrip("/") + encode_object_path(url))
    http_url.query = "&".join(
        f"{name}={quote(value, safe='', errors='surrogateescape')}" for name, value in sorted(parameters.items())
    )
    request = Request(method, http_url, headers, body=body)
    access_key = os.environ.get("AWS_ACCESS_KEY_ID", "").strip()
    secret_key = os.environ.get("AWS_SECRET_ACCESS_KEY", "").strip()
    if bool(access_key) != bool(secret_key):
        raise PoolError("needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither for anonymous access")
    if not access_key:
        return request
    return request._replace(auth_headers=_make_auth_headers(request, access_key, secret_key))


def _make_auth_headers(request: Request, access_key: str, secret_key: str) -> dict[str, str]:
    """Return the headers that sign `request`, whose query is already in canonical form."""
    timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    payload_hash = hashlib.sha256(request.body or b"").hexdigest()
    target = urlsplit(str(request.url))
    auth_headers = {
        "host": target.netloc.lower().removesuffix(_DEFAULT_PORTS[target.scheme]),
        "x-amz-content-sha256": payload_hash,
        "x-amz-date": timestamp,
    }
    if session_token := os.environ.get("AWS_SESSION_TOKEN", "").strip():
        auth_headers["x-amz-security-token"] = session_token
    amz_headers = {name: value for name, value in request.headers.items() if name.startswith("x-amz-")}
    signed_headers = dict(sorted((auth_headers | amz_headers).items()))
    header_names = ";".join(signed_headers)
    header_lines = "".join(f"{name}:{value}\n" for name, value in signed_headers.items())
    canonical_request = "\n".join(
        [request.method, target.path, request.url.query, header_lines, header_names, payload_hash]
    )

    scope_parts = [timestamp[:8], _get_region(), "s3", "aws4_request"]
    scope = "/".join(scope_parts)
    signing_key = f"AWS4{secret_key}".encode()
    for part in scope_parts:
        signing_key = hmac.digest(signing_key, part.encode(), "sha256")
    message = "\n".join([_ALGORITHM, timestamp, scope, hashlib.sha256(canonical_request.encode()).hexdigest()])
    signature = hmac.digest(signing_key, message.encode(), "sha256").hex()
    authorization = f"{_ALGORITHM} Credential={access_key}/{scope}, SignedHeaders={header_names}, Signature={signature}"
    return auth_headers | {"Authorization": authorization}


def get_part_size(total_size: int, min_part_size: int) -> int:
    """Return the part size in bytes with which `total_size` bytes need at most MAX_PART_COUNT parts."""
    return max(min_part_size, math.ceil(total_size / MAX_PART_COUNT))


def _split_into_parts(buffers: Iterable[Buffer], part_size: int) -> Iterator[bytes]:
    """Yield the concatenation of `buffers` in parts of `part_size` bytes. The last may be shorter."""
    part = bytearray()
    for buffer in buffers:
        remaining = memoryview(buffer).cast("B")
        while remaining:
            byte_count = part_size - len(part)
            part += remaining[:byte_count]
            remaining = remaining[byte_count:]
            if len(part) == part_size:
                complete_part = bytes(part)
                part.clear()
                yield complete_part
    if part:
        yield bytes(part)


def _parse_xml(data: bytes) -> Element:
    """Return the root of an XML document, with no namespace in any tag. It is `Invalid` if `data` is not XML."""
    try:
        root = ElementTree.fromstring(data.lstrip())  # S3 sends blanks to keep a slow request alive
    except ElementTree.ParseError:
        return Element("Invalid")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _get_error_code(error: Element) -> str:
    """Return the code of an S3 error. Its message is never shown, since it can quote the signature."""
    code = error.findtext("Code", "")
    return code if re.fullmatch(r"[A-Za-z0-9]{1,50}", code) else "no error code"


def _is_directory_marker(key: str) -> bool:
    return not key or key.endswith(_DIRECTORY_MARKER_SUFFIXES)


class S3Store(HttpStore):
    """Objects named by `s3://` URLs. Directory markers are not files: they are never listed or deleted."""

    def _make_get_request(self, path: str, headers: dict[str, str]) -> Request:
        return make_s3_request("GET", path, {}, headers)

    def _make_status_error(self, response: Response) -> PoolError:
        code = _get_error_code(_parse_xml(response.read(_MAX_ERROR_BYTES)))
        status = f"{describe_status(response.status)}, {code}"
        if code in _TRANSIENT_ERROR_CODES:
            raise TransientError(f"the server answered {status}")
        if response.status in (401, 403):
            return FileUnavailable(
                f"the server refuses access ({status}); check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        if response.status in (301, 307) or code == "AuthorizationHeaderMalformed":
            region = response.headers.get("x-amz-bucket-region", "its name")
            return PoolError(f"the bucket is in another region; set AWS_REGION to {region}")
        error_type = FileUnavailable if response.status < 500 or response.status == 501 else PoolError
        return error_type(f"the server answered {status}; check the URL and AWS_ENDPOINT_URL")

    def _receive_xml(self, response: Response, expected_tag: str) -> Element:
        """Return the result in `response`. S3 can report an error in the body of a 200 response."""
        if response.status != 200:
            raise self._make_status_error(response)
        root = _parse_xml(response.read())
        if root.tag != expected_tag:
            raise TransientError(f"the response is not a {expected_tag} ({_get_error_code(root)})")
        return root

    def _request_xml(self, request: Request, expected_tag: str) -> Element:
        return send_request(request, lambda response: self._receive_xml(response, expected_tag))

    def _receive_etag(self, response: Response) -> str:
        if response.status not in (200, 201, 204):
            raise self._make_status_error(response)
        return response.headers.get("ETag", "")

    def _list_entries(self, directory: str, tag: str, parameters: Mapping[str, str]) -> Iterator[tuple[str, Element]]:
        """Yield the key and the element of each `Contents` or `CommonPrefixes` in the listing of `directory`."""

        def receive_page(response: Response) -> Element | None:
            return None if response.status == 404 else self._receive_xml(response, "ListBucketResult")

        key = split_s3_url(directory)[1]
        prefix = f"{key}/" if key else ""
        parameters = {"list-type": "2", "encoding-type": "url", "prefix": prefix, **parameters}
        while True:
            page = send_request(make_s3_request("GET", split_origin(directory)[0], parameters, {}), receive_page)
            if page is None and "continuation-token" not in parameters:
                return
            if page is None:
                raise PoolError("the server answered 404 Not Found in the middle of a listing; run again")
            for entry in page.iterfind(tag):
                name = entry.findtext("Key") or entry.findtext("Prefix") or ""
                if page.findtext("EncodingType") == "url":
                    name = unquote_plus(name, errors="surrogateescape")
                if not name.startswith(prefix):
                    raise PoolError("the server lists a key outside the requested prefix; check AWS_ENDPOINT_URL")
                yield name.removeprefix(prefix), entry
            token = page.findtext("NextContinuationToken")
            if not token and page.findtext("IsTruncated", "").lower() != "true":
                return
            if not token or token == parameters.get("continuation-token"):
                raise PoolError("the server truncates a listing with no new continuation token; expected ListObjectsV2")
            parameters = {**parameters, "continuation-token": token}

    def can_list(self, directory: str) -> bool:
        """Return whether the listing of `directory` has an entry. A server that cannot list may give an empty one."""
        try:
            return next(self._list_entries(directory, "Contents", {"max-keys": "1"}), None) is not None
        except FileUnavailable:
            return False

    def list_states(self, directory: str) -> Iterator[tuple[str, FileState]]:
        for key, entry in self._list_entries(directory, "Contents", {}):
            if not _is_directory_marker(key):
                version = entry.findtext("ETag") or entry.findtext("LastModified")
                yield key, make_remote_state(version, int(entry.findtext("Size") or 0))

    def list_keys(self, directory: str) -> Iterator[str]:
        return (key for key, _ in self.list_states(directory))

    def list_subdirectories(self, directory: str) -> Iterable[str]:
        prefixes = self._list_entries(directory, "CommonPrefixes", {"delimiter": "/"})
        return [prefix.removesuffix("/") for prefix, _ in prefixes if prefix != "/"]

    def write(self, directory: str, key: str, data: Buffer | Pieces, sync: SyncPolicy = "soon") -> None:
        url = join_path(directory, key)
        if isinstance(data, Pieces):
            self._write_pieces(url, data)
        elif (size := memoryview(data).nbytes) > MAX_SINGLE_REQUEST_BYTES:
            self._write_pieces(url, Pieces([data], size))
        else:
            self._upload_bytes(url, {}, bytes(data))

    def _upload_bytes(self, url: str, parameters: Mapping[str, str], body: bytes) -> str:
        """Upload an object or a part, and return its ETag."""
        return send_request(make_s3_request("PUT", url, parameters, {}, body), self._receive_etag)

    def _write_pieces(self, url: str, pieces: Pieces) -> None:
        part_size = get_part_size(pieces.max_size, MIN_PART_BYTES)
        parts = _split_into_parts(pieces.buffers, part_size)
        first_part = next(parts, b"")
        if len(first_part) < part_size:
            self._upload_bytes(url, {}, first_part)
            return
        self._upload_multipart(url, chain([first_part], parts), partial(self._upload_bytes, url))

    def copy(self, source_url: str, target_url: str, size: int) -> None:
        """Copy an object of `size` bytes on the server."""
        headers = {"x-amz-copy-source": encode_object_path(source_url)}
        if size <= MAX_SINGLE_REQUEST_BYTES:
            self._request_xml(make_s3_request("PUT", target_url, {}, headers, b""), "CopyObjectResult")
            return
        part_size = get_part_size(size, COPIED_PART_BYTES)

        def copy_part(parameters: Mapping[str, str], start: int) -> str:
            range_header = {"x-amz-copy-source-range": f"bytes={start}-{min(start + part_size, size) - 1}"}
            request = make_s3_request("PUT", target_url, parameters, headers | range_header, b"")
            return self._request_xml(request, "CopyPartResult").findtext("ETag", "")

        self._upload_multipart(target_url, range(0, size, part_size), copy_part)

    def _upload_multipart[Part](
        self, url: str, parts: Iterable[Part], send_part: Callable[[Mapping[str, str], Part], str]
    ) -> None:
        """Create an object from `parts`. `send_part` takes the query parameters and a part, and returns its ETag."""
        request = make_s3_request("POST", url, {"uploads": ""}, {}, b"")
        upload = {"uploadId": self._request_xml(request, "InitiateMultipartUploadResult").findtext("UploadId", "")}
        try:
            manifest = Element("CompleteMultipartUpload", xmlns=_XML_NAMESPACE)
            for number, part in enumerate(parts, start=1):
                entry = SubElement(manifest, "Part")
                SubElement(entry, "PartNumber").text = str(number)
                SubElement(entry, "ETag").text = send_part(upload | {"partNumber": str(number)}, part)
            request = make_s3_request("POST", url, upload, {}, ElementTree.tostring(manifest))
            self._request_xml(request, "CompleteMultipartUploadResult")
        except BaseException:
            with suppress(PoolError):  # the parts of an upload that is not aborted are billed
                send_request(make_s3_request("DELETE", url, upload, {}), self._receive_etag)
            raise

    def delete(self, directory: str, keys: Iterable[str]) -> None:
        for batch in batched(keys, _MAX_DELETED_KEYS, strict=False):
            document = Element("Delete", xmlns=_XML_NAMESPACE)
            for key in batch:
                SubElement(SubElement(document, "Object"), "Key").text = split_s3_url(f"{directory}/{key}")[1]
            body = ElementTree.tostring(document, encoding="utf-8")
            checksum = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
            request = make_s3_request(
                "POST", split_origin(directory)[0], {"delete": ""}, {"Content-MD5": checksum}, body
            )
            error = self._request_xml(request, "DeleteResult").find("Error")
            if error is not None:
                raise PoolError(f"the server did not delete {error.findtext('Key')} ({_get_error_code(error)})")
