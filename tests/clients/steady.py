"""Apps on gRPC's C core and on etcd's JSON API. tests/e2e/lab/steady.rs describes what they do and print.

steady.py grpcio DEADLINE_SECONDS URL SLOW_WATCHES
steady.py json DEADLINE_SECONDS URL
steady.py burst DEADLINE_SECONDS URL...
"""

import base64
import contextlib
import http.client
import itertools
import json
import os
import queue
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

LEASE_SECONDS = 60
# It has no period, so that a misplaced piece shows.
LARGE = b"".join(b"%08d" % n for n in range(12800))
CALL_NUMBERS = itertools.count(1)


class Grpcio:
    """Everything shares one connection."""

    def __init__(self, url, deadline):
        os.environ["GRPC_DNS_RESOLVER"] = "native"
        import grpc
        from etcd3 import etcdrpc

        options = [
            ("grpc.max_receive_message_length", -1),
            # Otherwise the pause before a reconnection could outlast the next fault.
            ("grpc.initial_reconnect_backoff_ms", 2000),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.dns_min_time_between_resolutions_ms", 200),
        ]
        target = url.netloc
        if "," in target:
            target = f"ipv4:{target}"
            options.append(("grpc.lb_policy_name", "round_robin"))
        if url.scheme == "https":
            files = [Path("tls", name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt")]
            channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*files), options)
        else:
            channel = grpc.insecure_channel(target, options)
        self.errors = (grpc.RpcError, StopIteration, ValueError)
        self.rpc = etcdrpc
        self.kv = etcdrpc.KVStub(channel)
        self.leases = etcdrpc.LeaseStub(channel)
        self.watches = etcdrpc.WatchStub(channel)
        self.patiently = {"timeout": deadline, "wait_for_ready": True}
        self.renewals = None

    def put(self, key, value, lease=0):
        self.kv.Put(self.rpc.PutRequest(key=key, value=value, lease=lease), **self.patiently)

    def get(self, key):
        return [kv.value for kv in self.kv.Range(self.rpc.RangeRequest(key=key), **self.patiently).kvs]

    def grant(self):
        return self.leases.LeaseGrant(self.rpc.LeaseGrantRequest(TTL=LEASE_SECONDS), **self.patiently).ID

    def renew(self, lease):
        """All renewals use one stream, for as long as it lasts."""
        requests, replies = self.renewals or self.open(self.leases.LeaseKeepAlive)
        self.renewals = None
        requests.put(self.rpc.LeaseKeepAliveRequest(ID=lease))
        seconds = next(replies).TTL
        self.renewals = (requests, replies)
        return seconds

    def watch(self, key, end, revision):
        requests, replies = self.open(self.watches.Watch)
        create = self.rpc.WatchCreateRequest(key=key, range_end=end, start_revision=revision)
        requests.put(self.rpc.WatchRequest(create_request=create))
        for reply in replies:
            if reply.canceled:
                raise ValueError(f"cancelled: {reply.cancel_reason}")
            for event in reply.events:
                yield event.kv.mod_revision, event.kv.version

    def open(self, method):
        requests = queue.Queue()
        replies = method(iter(requests.get, None), wait_for_ready=True)
        replies.add_done_callback(lambda _: requests.put(None))
        return requests, replies


class Json:
    """Each thread keeps one HTTP/1.1 connection."""

    errors = (OSError, http.client.HTTPException, ValueError)

    def __init__(self, url, deadline):
        self.url = url
        self.deadline = deadline
        self.tls = tls_context(url)
        self.local = threading.local()

    def put(self, key, value, lease=0):
        self.post("kv/put", {"key": encode(key), "value": encode(value), "lease": lease})

    def get(self, key):
        return [base64.b64decode(kv["value"]) for kv in self.post("kv/range", {"key": encode(key)}).get("kvs", [])]

    def grant(self):
        return self.post("lease/grant", {"TTL": LEASE_SECONDS})["ID"]

    def renew(self, lease):
        return int(self.post("lease/keepalive", {"ID": lease})["result"].get("TTL", 0))

    def watch(self, key, end, revision):
        create = {"key": encode(key), "range_end": encode(end), "start_revision": revision}
        connection = self.connect(timeout=None)
        try:
            connection.request("POST", "/v3/watch", json.dumps({"create_request": create}))
            for line in connection.getresponse():
                for event in parse(line)["result"].get("events", []):
                    yield int(event["kv"]["mod_revision"]), int(event["kv"].get("version", 0))
        finally:
            connection.close()

    def post(self, path, request):
        if not hasattr(self.local, "connection"):
            self.local.connection = self.connect(self.deadline)
        try:
            self.local.connection.request("POST", f"/v3/{path}", json.dumps(request))
            return parse(self.local.connection.getresponse().read())
        except self.errors:
            self.local.connection.close()
            raise

    def connect(self, timeout):
        if self.tls:
            return http.client.HTTPSConnection(self.url.netloc, timeout=timeout, context=self.tls)
        return http.client.HTTPConnection(self.url.netloc, timeout=timeout)


def main():
    kind = sys.argv[1]
    deadline = float(sys.argv[2])
    if kind == "burst":
        burst([urlsplit(url) for url in sys.argv[3:]], deadline)
    elif kind == "grpcio":
        run(Grpcio(urlsplit(sys.argv[3]), deadline), b"steady/grpcio/", slow_watches=int(sys.argv[4]))
    else:
        run(Json(urlsplit(sys.argv[3]), deadline), b"steady/json/", slow_watches=0)


def run(client, prefix, slow_watches):
    lease = insist(client, client.grant)
    insist(client, partial(client.put, prefix + b"leased", b"v", lease))
    insist(client, partial(client.put, prefix + b"large", LARGE))
    jobs = [
        partial(watch, client, "everything", b"\0", end=b"\0"),
        partial(watch, client, "marker", b"steady/marker"),
        partial(every, 0.3, "small", client, partial(put_or_get, client, prefix + b"small", b"v")),
        partial(every, 1, "large", client, partial(put_or_get, client, prefix + b"large", LARGE)),
        partial(every, 1, "renewal", client, lambda _: renew(client, lease)),
    ]
    jobs += [partial(watch, client, f"slow-{n}", prefix + b"large", slowly=True) for n in range(slow_watches)]
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def insist(client, action):
    """On a busy machine, an election can fail a call before any fault has begun."""
    for _ in range(5):
        with contextlib.suppress(*client.errors):
            return action()
        time.sleep(1)
    return action()


def watch(client, name, key, end=b"", slowly=False):
    """Neither client resumes a watch by itself, so each end is reported, and a new watch goes on from there."""
    seen = 0
    while True:
        reason = "closed"
        try:
            for revision, version in client.watch(key, end, seen + 1):
                seen = revision
                report("event", name, revision=seen, version=version)
                if slowly:
                    dawdle()
        except client.errors as error:
            reason = describe(error)
        report("end", name, error=reason)
        time.sleep(0.2)


def dawdle():
    for _ in range(10):
        if not Path("hurry").exists():
            time.sleep(0.5)


def put_or_get(client, key, value, turn):
    if turn % 2 == 0:
        client.put(key, value)
    elif client.get(key) not in ([], [value]):
        raise ValueError("the value is damaged")


def renew(client, lease):
    if client.renew(lease) <= 0:
        raise ValueError("the lease has expired")


def every(period, name, client, action):
    for turn in itertools.count():
        call(name, client.errors, partial(action, turn))
        time.sleep(period)


def burst(urls, deadline):
    """Linux gives one source port to connections for different members now and then. Here every round does."""
    tls = tls_context(urls[0])

    def ask(url, connection, half_closes):
        connection.sendall(f"GET /version HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
        if half_closes:
            # SSLSocket's own shutdown would stop decrypting.
            socket.socket.shutdown(connection, socket.SHUT_WR)
        with http.client.HTTPResponse(connection) as reply:
            reply.begin()
            parse(reply.read())

    def dial_and_ask(url, port, held):
        connection = socket.socket()
        connection.settimeout(deadline)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        connection.bind(("", port))
        connection.connect((url.hostname, url.port))
        if tls:
            connection = tls.wrap_socket(connection, server_hostname=url.hostname)
        held.append(connection)
        ask(url, connection, half_closes=port % 4 == 0)

    def one_round(port):
        held = []
        for url in urls:
            call("new connection", Json.errors, partial(dial_and_ask, url, port, held))
        for connection in held:
            connection.close()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(one_round, range(20000, 20100)))


def call(name, errors, action):
    number = next(CALL_NUMBERS)
    report("call", name, number=number)
    try:
        action()
    except errors as error:
        report("result", name, number=number, error=describe(error))
    else:
        report("result", name, number=number)


def tls_context(url):
    if url.scheme != "https":
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations("tls/ca.crt")
    context.load_cert_chain("tls/tls.crt", "tls/tls.key")
    return context


def parse(body):
    try:
        reply = json.loads(body)
    except ValueError:
        raise ValueError(body[:200]) from None
    if "error" in reply:
        raise ValueError(reply["error"])
    return reply


def encode(data):
    return base64.b64encode(data).decode()


def describe(error):
    return f"{error.code().name}: {error.details()}" if hasattr(error, "details") else repr(error)


def report(what, name, **fields):
    # One write, so that the threads' lines do not mix.
    os.write(1, json.dumps({"is": what, "name": name, "at": time.time(), **fields}).encode() + b"\n")


if __name__ == "__main__":
    main()
