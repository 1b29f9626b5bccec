"""A stand-in for the Hugging Face Hub, after its documented API and limits. It has the private dataset lab/arm."""

import hashlib
import json
import math
import re
import threading
import time
from collections import Counter
from urllib.parse import parse_qs, quote, unquote, urlsplit

from testkit.servers import Handler, Server

PAGE = 4  # entries of a listing


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Downloads(Handler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.query != f"signature={self.server.signature}":
            return self.reply(403)
        commit, _, path = unquote(url.path)[1:].partition("/")
        return self.reply_with_file((self.server.commits[commit] / path).read_bytes())


class _Api(Handler):
    def do_GET(self):
        url, form = urlsplit(self.path), parse_qs(self.body().decode())
        hub, path = self.server, unquote(url.path)
        if fault := hub.fault(path):
            return hub.stopping.wait(30) if fault == "stall" else self.reply(fault)
        if limit := hub.count("resolvers" if "/resolve/" in path else "api"):
            return self.reply(429, headers=limit)
        if self.headers["authorization"] != "Bearer secret":
            return self.reply(401)
        match = re.fullmatch(r"(?:/api)?/datasets/lab/arm/([\w-]+)/?([^/]*)/?(.*)", path)
        if match and match[1] == "refs":
            refs = [{"name": name} for name in hub.revisions]
            return self.send_json({"branches": refs[:1], "tags": refs[1:], "converts": []})
        root = match and (hub.revisions.get(match[2]) or hub.commits.get(match[2]))
        if not root or not (root / match[3]).exists():
            return self.reply(404)
        if match[1] == "revision":
            return self.send_json({"sha": commit_of(root)})
        if match[1] == "paths-info":
            return self.send_json([_entry(root, root / name) for name in form["paths"] if (root / name).exists()])
        if match[1] == "tree":
            return self.send_page(root, sorted((root / match[3]).rglob("*")), url)
        if path.endswith((".json", ".jsonl")):  # Git holds those, and the file server the large ones
            return self.reply_with_file((root / match[3]).read_bytes())
        address = f"{hub.downloads.url}/{match[2]}/{quote(match[3])}?signature={hub.downloads.signature}"
        return self.reply(302, headers={"location": address})

    do_POST = do_GET

    def send_json(self, value, headers=()):
        self.reply(200, json.dumps(value).encode(), headers)

    def send_page(self, root, files, url):
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = {"link": f'<{self.server.url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'}
        self.send_json([_entry(root, file) for file in files[start:][:PAGE]], link if files[start + PAGE :] else {})


def _entry(root, path):
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": commit_of(path)}


class Hub(Server):
    """`revisions` has the folder of main, and then that of each tag. `fault(path)` gives None, a status or "stall"."""

    def __init__(self, revisions, allowed=math.inf, window=2):
        self.revisions = revisions
        self.commits = {commit_of(folder): folder for folder in revisions.values()}
        self.fault = lambda path: None
        self.downloads = Server(_Downloads)
        self.downloads.commits, self.downloads.signature = self.commits, "first"
        self._allowed, self._window = allowed, window
        self._counts, self._counting = Counter(), threading.Lock()
        self.refused = 0
        super().__init__(_Api)

    def count(self, bucket):
        """The headers of a refusal, once this fixed window's requests are used up."""
        number, passed = divmod(time.monotonic(), self._window)
        with self._counting:
            self._counts[bucket, number] += 1
            if self._counts[bucket, number] <= self._allowed:
                return None
            self.refused += 1
        policy = f'"fixed window";"{bucket}";q={self._allowed};w={self._window}'
        return {"RateLimit": f'"{bucket}";r=0;t={int(self._window - passed)}', "RateLimit-Policy": policy}

    def server_close(self):
        self.downloads.server_close()
        super().server_close()
