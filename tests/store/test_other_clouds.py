"""az:// against Azurite, and gs:// against a stand-in for the XML API of Google Cloud Storage."""

import base64
import hashlib
import hmac
import json
import re
import threading
import urllib.request
from email.utils import formatdate
from itertools import count
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np
import pytest

from roboshard import StorageError
from roboshard.store import load_version
from roboshard.store.storage import LocalStorage, open_storage
from testkit import rlds, servers
from testkit.support import assert_same, build, read_all

pytestmark = pytest.mark.slow

RECIPE = {"val_episodes": 3, "shard_mb": 0.4, "extra": "force,success"}
AZURE_KEY = base64.b64encode(b"a key for tests").decode()


class _Google(servers.Handler):
    def answer(self):
        url, sent, server = urlsplit(self.path), self.body(), self.server
        query = {name: values[0] for name, values in parse_qs(url.query, keep_blank_values=True).items()}
        bucket, _, key = unquote(url.path)[1:].partition("/")
        if not self.headers["authorization"] and (bucket != "public" or self.command not in ("GET", "HEAD")):
            return self.reply(401)
        with server.turn:
            objects = server.buckets.setdefault(bucket, {})
            if not key:
                return self.send_page(objects, query)
            if "uploads" in query:
                server.parts[key] = {}
                return self.reply(
                    200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
                )
            if "partNumber" in query:
                server.parts[key][int(query["partNumber"])] = sent
                return self.reply(200, headers={"etag": '"part"'})
            if "uploadId" in query:
                sent = b"".join(part for _, part in sorted(server.parts.pop(key).items()))
            if self.command in ("PUT", "POST"):
                if self.headers["x-goog-if-generation-match"] not in (None, str(objects.get(key, (b"", 0))[1])):
                    return self.reply(412)
                objects[key] = (sent, next(server.generations))
                done = f"<CompleteMultipartUploadResult><ETag>{objects[key][1]}</ETag></CompleteMultipartUploadResult>"
                return self.reply(200, done.encode(), self.stamps(objects[key][1]))
            if key not in objects:
                return self.reply(404)
            data, generation = objects.pop(key) if self.command == "DELETE" else objects[key]
        return self.reply(204) if self.command == "DELETE" else self.reply_with_file(data, self.stamps(generation))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def stamps(self, generation):
        return {"etag": f'"{generation}"', "x-goog-generation": generation, "last-modified": formatdate(usegmt=True)}

    def send_page(self, objects, query):
        after, prefix = query.get("continuation-token", ""), query.get("prefix", "")
        keys = sorted(key for key in objects if key.startswith(prefix) and key > after)
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key][0])}</Size><ETag>{objects[key][1]}</ETag>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[:5]
        )
        more = f"<NextContinuationToken>{escape(keys[4])}</NextContinuationToken>" if keys[5:] else ""
        if more and next(self.server.pages) % 3 == 0:
            return self.reply(503)
        return self.reply(200, f"<ListBucketResult>{entries}{more}</ListBucketResult>".encode())


class Google(servers.Server):
    """Every third page of a long listing fails. Anyone may read the bucket `public`."""

    def __init__(self):
        self.buckets, self.parts, self.turn = {}, {}, threading.Lock()
        self.generations, self.pages = count(1), count(1)
        super().__init__(_Google)


def service_account(path):
    """With such a file a client signs its own token, and asks no server for one."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    text = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"private_key": text.decode(), "private_key_id": "1", "client_email": "tests@example.invalid"}
    path.write_text(json.dumps({"type": "service_account", **account}))
    return path


@pytest.fixture
def google(tmp_path, monkeypatch):
    with Google() as server:
        own = {"endpoint": server.url, "key_file": service_account(tmp_path / "account.json").name}
        (tmp_path / "buckets.yaml").write_text(
            json.dumps({"gs://robots": own, "gs://public": {"endpoint": server.url}})
        )
        monkeypatch.setenv("ROBOSHARD_BUCKETS", str(tmp_path / "buckets.yaml"))
        monkeypatch.setenv("ROBOSHARD_ANONYMOUS", "gs://public")
        yield server


def create_container(endpoint, name):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *(f"{header}:{value}" for header, value in headers.items())]
    lines += [f"/lab{urlsplit(endpoint).path}/{name}", "restype:container"]
    signature = hmac.digest(base64.b64decode(AZURE_KEY), "\n".join(lines).encode(), hashlib.sha256)
    headers["authorization"] = f"SharedKey lab:{base64.b64encode(signature).decode()}"
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/{name}?restype=container", None, headers, method="PUT"))


@pytest.fixture(scope="module")
def azurite():
    if not servers.AZURITE.exists():
        pytest.skip("Azurite is not installed; `make azurite` installs it")
    with servers.azurite("lab", AZURE_KEY) as endpoint:
        create_container(endpoint, "robots")
        yield endpoint


@pytest.fixture
def azure(azurite, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "lab")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", azurite)


@pytest.fixture(params=["google", "azure"])
def bucket(request):
    request.getfixturevalue(request.param)
    return {"google": "gs://robots", "azure": "az://robots"}[request.param]


def test_a_stores_whole_life(bucket, arm, arm_recording, run, tmp_path):
    source, raw, store = LocalStorage(str(arm_recording.root)), open_storage(f"{bucket}/raw é"), f"{bucket}/arm"
    for file in source.list():
        raw.write(file.path, source.read(file.path, file.size))
    assert build(raw.location, store, workers=2, **RECIPE).id == arm.id
    assert build(raw.location, store, **RECIPE).shards_written == 0
    assert_same(read_all(store, shuffle=True), read_all(arm, shuffle=True))
    assert run("verify", store)[0] == run("tag", store, "v1")[0] == 0
    assert run("copy", f"{store}@v1", tmp_path / "back")[1].endswith(f"@{arm.id}\n")

    growing = f"{bucket}/growing"
    build(raw.location, growing, episodes="0:3")
    build(raw.location, growing, episodes="3:6", append_to=growing)
    assert len(load_version(growing).episodes) == 6

    assert run("remove", f"{store}@latest", "--force")[0] == run("gc", store, "--delete")[0] == 0
    assert not list(open_storage(store).list())


def test_an_upload_in_parts_a_swap_and_a_changed_file(bucket):
    storage, data = open_storage(f"{bucket}/plumbing"), np.random.default_rng(0).bytes(9 << 20)
    storage.write("big", data)
    file = storage.stat("big")
    assert b"".join(storage.blocks(file)) == data
    storage.write("big", data[::-1])
    with pytest.raises(StorageError, match="changed while it was in use"):
        list(storage.blocks(file))

    def overtaken(found):
        if found == b"one":
            storage.write("tag", b"another's")
        return found == b"one"

    assert storage.swap("tag", lambda found: found is None, b"one")
    assert not storage.swap("tag", overtaken, b"two")
    assert storage.read("tag", 100) == b"another's"


def test_open_x_is_read_from_a_public_bucket_with_no_keys(google, tmp_path, store):
    features = rlds.schema({"observation/image": (32, 64), "action": 2})
    source = rlds.write(tmp_path / "source", "plain", features, train=[[{"length": 6}] * 2] * 2)
    google.buckets["public"] = {
        f"robotics/plain/0.1.0/{file.name}": (file.read_bytes(), 1) for file in source.iterdir()
    }
    local = build(source, tmp_path / "local", preset="none")
    assert build("gs://public/robotics/plain", store, preset="none").id == local.id
    assert not any(headers["authorization"] for _, _, headers, _ in google.requests)


def test_an_azure_key_in_a_file_comes_before_the_variables(azure, azurite, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"wrong").decode())
    with pytest.raises(StorageError, match=re.escape("was refused. Check the credentials")):
        open_storage("az://robots/keys").write("x", b"1")
    (tmp_path / "key").write_text(f"{AZURE_KEY}\n")
    (tmp_path / "buckets.yaml").write_text("az://robots: {key_file: key}")
    monkeypatch.setenv("ROBOSHARD_BUCKETS", str(tmp_path / "buckets.yaml"))
    open_storage("az://robots/keys").write("x", b"1")
    assert open_storage("az://robots/keys").read("x", 10) == b"1"
