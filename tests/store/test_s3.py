"""S3 as its documentation has it: keys that rotate, regions, slow links, and listings that fail now and then."""

import datetime
import ipaddress
import json
import os
import re
import ssl
import sys
import threading
from collections import Counter

import numpy as np
import pytest

from roboshard import ConfigError, StorageError
from roboshard.loaders import ShardLoader
from roboshard.store import load_version
from roboshard.store.storage import open_storage
from roboshard.store.storage import s3 as s3_module
from testkit import servers
from testkit.recordings import Recording
from testkit.servers import upload
from testkit.support import assert_same, build, joined, read_all

pytestmark = pytest.mark.slow

ARM, RAW = "s3://robots/stores/arm", "s3://robots/raw"
RECIPE = {"val_episodes": 3, "shard_mb": 0.4, "extra": "force,success"}


@pytest.fixture(scope="module")
def s3(arm, arm_recording):
    with servers.moto("robots") as client:
        upload(client, arm.store, "stores/arm")
        upload(client, arm_recording.root, "raw")
        yield client


def signed_by(headers):
    """The key and the region of a request."""
    match = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", headers["authorization"] or "")
    return match and match.groups()


def forget_variable_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


class Rotating:
    """Keys in a file, of which the server takes only the newest. They change after these counts of requests."""

    def __init__(self, file, proxy, only, after):
        self.file, self.only, self.after = file, only, after
        self.seen = self.number = 0
        self.write()
        proxy.refusal = self.refusal

    def write(self):
        draft = self.file.with_suffix(".new")
        keys = f"aws_access_key_id = key{self.number}\naws_secret_access_key = s\naws_session_token = t"
        draft.write_text(f"[default]\n{keys}\n")
        draft.replace(self.file)

    def refusal(self, method, path, headers):
        if signed_by(headers)[0] != f"key{self.number}":
            return 400, "ExpiredToken", {}
        self.seen += self.only in path
        if self.only in path and self.seen in self.after:
            self.number += 1
            self.write()
        return None


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    forget_variable_keys(monkeypatch)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "credentials"


@pytest.mark.parametrize("workers", [1, 2])
def test_a_build_outlives_two_rotations_of_its_keys(proxy, key_file, arm, workers):
    keys = Rotating(key_file, proxy, ".mp4", after=(2, 7))
    assert build(RAW, f"s3://robots/rotated/{workers}", workers=workers, **RECIPE).id == arm.id
    assert keys.number == 2


def test_an_epoch_outlives_two_rotations_of_its_keys(proxy, key_file, arm):
    keys = Rotating(key_file, proxy, "shards/", after=(20, 50))
    assert_same(read_all(ARM, 4, shuffle=True, in_flight=4), read_all(arm, 4, shuffle=True))
    assert keys.number == 2


def test_a_program_that_gives_the_keys_may_fail_at_times(proxy, arm, tmp_path, monkeypatch):
    keys = json.dumps({"Version": 1, "AccessKeyId": "fetched", "SecretAccessKey": "secret"})
    program = tmp_path / "keys.py"
    program.write_text(
        f"import os\nprint({keys!r}) if os.path.exists('{tmp_path}/up') else exit(open('{tmp_path}/up', 'w'))"
    )
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {sys.executable} {program}\n")
    forget_variable_keys(monkeypatch)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert load_version(ARM).id == arm.id
    assert {signed_by(headers)[0] for _, _, headers, _ in proxy.requests} == {"fetched"}


def test_keys_that_were_never_good_are_refused_at_once(proxy):
    proxy.refusal = lambda *_: (400, "ExpiredToken", {})
    with pytest.raises(StorageError, match="Check the credentials"):
        open_storage(ARM).read("tags/latest", 100)
    assert len(proxy.requests) < 8


def test_a_build_and_an_epoch_outlive_a_link_of_200_kb_a_second(s3, tmp_path, monkeypatch):
    recording = Recording(tmp_path / "source", (32,), cameras=("front",))
    local = build(recording, tmp_path / "far", image_size=256)
    assert local.bytes > 30 * 200e3  # the shard takes longer than a request may stall
    with servers.Proxy(s3.meta.endpoint_url, link=200e3) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", link.url)
        assert build(recording, "s3://robots/far", image_size=256).id == local.id
        with ShardLoader("s3://robots/far", 4, split="all", deadline=20) as loader:
            assert_same(joined(loader), read_all(local, 4, shuffle=True))
        assert sum(method == "PUT" and "shards/" in path for method, path, _, _ in link.requests) == 1


def test_only_the_part_that_failed_is_sent_again(proxy, s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_PART_BYTES", 5 << 20)
    data, faults = np.random.default_rng(0).bytes(12 << 20), iter([500, 503])
    proxy.fault = lambda method, path: next(faults, None) if "partNumber=2" in path else None
    open_storage("s3://robots/parts").write("big", data)
    parts = Counter(part for _, path, _, _ in proxy.requests for part in re.findall(r"partNumber=(\d)", path))
    assert parts == {"1": 1, "2": 3, "3": 1}
    assert s3.get_object(Bucket="robots", Key="parts/big")["Body"].read() == data


def test_only_the_page_that_failed_is_listed_again(proxy, s3, monkeypatch):
    call = s3_module.S3Storage._call
    monkeypatch.setattr(s3_module.S3Storage, "_call", lambda *given, **named: call(*given, MaxKeys=2, **named))
    proxy.fault = lambda method, path: 503 if len(proxy.requests) % 2 else None
    expected = [entry["Key"] for entry in s3.list_objects_v2(Bucket="robots", Prefix="raw/")["Contents"]]
    assert [f"raw/{file.path}" for file in open_storage(RAW).list()] == expected
    assert len(proxy.requests) == 2 * -(-len(expected) // 2) - 1


def test_odd_keys_beside_a_source_do_not_block_it(proxy, s3, arm, arm_recording, store):
    upload(s3, arm_recording.root, "odd")
    for key in ("logs//x.txt", "folder/", "a/../b"):
        s3.put_object(Bucket="robots", Key=f"odd/{key}", Body=b"")
    assert build("s3://robots/odd", store, **RECIPE).id == arm.id


def test_a_provider_without_bulk_deletes(proxy, s3, arm, run):
    upload(s3, arm.store, "plain")
    proxy.fault = lambda method, path: 501 if path.endswith("?delete") else None
    assert run("remove", "s3://robots/plain@latest", "--force")[0] == run("gc", "s3://robots/plain", "--delete")[0] == 0
    assert s3.list_objects_v2(Bucket="robots", Prefix="plain/")["KeyCount"] == 0


@pytest.mark.parametrize("status", [405, 501, 507])
def test_a_permanent_error_is_not_retried(proxy, status):
    proxy.fault = lambda method, path: status
    storage = open_storage(ARM)
    for request in (lambda: storage.write("x", b""), lambda: list(storage.list()), lambda: storage.delete("x")):
        with pytest.raises(StorageError, match="rejected a request"):
            request()
    assert len(proxy.requests) == 3


@pytest.mark.parametrize(("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
def test_a_buckets_region_is_found(proxy, arm, status, code):
    elsewhere = (status, code, {"x-amz-bucket-region": "eu-north-1"})
    proxy.added_headers = list(elsewhere[2].items())
    proxy.refusal = lambda method, path, headers: None if signed_by(headers)[1] == "eu-north-1" else elsewhere
    assert build(RAW, f"s3://robots/north/{status}/arm", **RECIPE).id == arm.id
    assert_same(read_all(f"s3://robots/north/{status}/arm"), read_all(arm))


def test_a_source_and_a_store_at_two_providers(proxy, arm, tmp_path, monkeypatch):
    with servers.moto("other") as client, servers.Proxy(client.meta.endpoint_url) as other:
        (tmp_path / "keys").write_text("[second]\naws_access_key_id = secondkey\naws_secret_access_key = secret\n")
        (tmp_path / "buckets.yaml").write_text(
            f"s3://other: {{endpoint: '{other.url}', profile: second, region: auto}}"
        )
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        monkeypatch.setenv("ROBOSHARD_BUCKETS", str(tmp_path / "buckets.yaml"))
        assert build(RAW, "s3://other/arm", workers=2, **RECIPE).id == arm.id
        assert {signed_by(headers) for _, _, headers, _ in other.requests} == {("secondkey", "auto")}
        assert {signed_by(headers) for _, _, headers, _ in proxy.requests} == {("testkey", "us-east-1")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s3://robots/arm: {region: x}", "buckets without a path"),
        ("s3://robots: {regoin: x}", "Did you mean 'region'"),
        ("s3://robots: {endpoint: 'https://me:secret@127.0.0.1'}", "no password"),
        ("s3://robots: eu-west-1", "`key: value` lines"),
    ],
)
def test_a_wrong_file_of_buckets_is_refused(tmp_path, monkeypatch, text, message):
    (tmp_path / "buckets.yaml").write_text(text)
    monkeypatch.setenv("ROBOSHARD_BUCKETS", str(tmp_path / "buckets.yaml"))
    with pytest.raises(ConfigError, match=message):
        open_storage(ARM)


def test_a_public_source_is_read_unsigned_while_the_store_is_signed(proxy, s3, arm, arm_recording, monkeypatch):
    s3.create_bucket(Bucket="public", ACL="public-read")
    for path in filter(os.path.isfile, arm_recording.root.rglob("*")):
        key = str(path.relative_to(arm_recording.root))
        s3.put_object(Bucket="public", Key=key, Body=path.read_bytes(), ACL="public-read")
    monkeypatch.setenv("ROBOSHARD_ANONYMOUS", "gs://elsewhere,s3://public")
    assert build("s3://public", "s3://robots/from-public", **RECIPE).id == arm.id
    signed = {(path.startswith("/robots"), bool(signed_by(headers))) for _, path, headers, _ in proxy.requests}
    assert signed == {(True, True), (False, False)}


def own_authority(folder):
    """The file of a new authority's certificate, and the TLS settings of a server on loopback that it vouches for."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now, day = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(), datetime.timedelta(days=2)
    authority, server = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("authority", "server"))

    def certificate(subject, extension):
        builder = x509.CertificateBuilder(authority, subject, key.public_key(), 1, now - day, now + day)
        return (
            builder.add_extension(extension, True).sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        )

    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "authority.pem").write_bytes(certificate(authority, x509.BasicConstraints(True, None)))
    (folder / "server.pem").write_bytes(certificate(server, address) + secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem")
    return folder / "authority.pem", tls


def test_a_private_authority_is_trusted_once_it_is_named(s3, arm, tmp_path, monkeypatch):
    bundle, tls = own_authority(tmp_path)
    with servers.Proxy(s3.meta.endpoint_url, tls=tls) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        for request in (lambda: load_version(ARM), lambda: list(open_storage(ARM).list())):
            with pytest.raises(StorageError, match="Name its authority's file in AWS_CA_BUNDLE"):
                request()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
        assert build(RAW, "s3://robots/private", **RECIPE).id == arm.id


def test_a_doubled_slash_after_the_bucket_means_the_same_place(proxy, arm):
    build("s3://robots//raw", "s3://robots//doubled/arm", **RECIPE)
    assert_same(read_all("s3://robots/doubled/arm"), read_all(arm))


def test_a_large_upload_has_the_checksum_that_a_variable_asks_for(proxy, monkeypatch):
    monkeypatch.setenv("AWS_CHECKSUM_ALGORITHM", "sha256")
    open_storage("s3://robots/checked").write("big", bytes(1 << 20))
    assert [bool(headers["x-amz-checksum-sha256"]) for _, _, headers, _ in proxy.requests] == [True]


def test_a_named_profile_outlives_a_moment_in_which_its_file_is_empty(proxy, key_file, monkeypatch):
    def write(key):
        key_file.write_text(f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = s\n")

    write("old")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    storage = open_storage(ARM)
    before = storage.stat("tags/latest")
    proxy.refusal = lambda method, path, headers: (400, "ExpiredToken", {}) if signed_by(headers)[0] == "old" else None
    key_file.write_text("")
    threading.Timer(1, write, ["new"]).start()
    assert storage.stat("tags/latest") == before


def test_a_file_that_the_keys_may_not_see_is_refused_at_once(proxy):
    storage = open_storage(ARM)
    assert storage.stat("tags/latest")
    proxy.refusal = lambda *_: (403, "AccessDenied", {})
    with pytest.raises(StorageError, match="Check the credentials"):
        storage.stat("marks.json")
    assert len(proxy.requests) == 3
