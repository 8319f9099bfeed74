"""Tokens, the trusted proxy, and what the client will send where."""

import hashlib
import json
import socket
import threading
import time

import pytest

import sparkloom as sl
from sparkloom.transport import spark
from sparkloom.transport.link import Link
from sparkloom_server.store.store import Store
from tests.server.coordinator.tenancy.office import server_command
from tests.servers import until


def tenant_at(url):
    with sl.connect(url) as loom:
        return loom._link.query(server={}).server.tenant


def caller_at(url):
    with sl.connect(url) as loom:
        server = loom._link.query(server={}).server
    return server.tenant, server.person, server.role


def refusal(url):
    try:
        tenant_at(url)
    except sl.NotAllowedError as error:
        return str(error)
    return ""


def test_a_token_works_from_its_creation_to_its_revocation(office, tmp_path):
    (tmp_path / "conf").write_text(f"spark.sparkloom.store {office.server.store}\n")
    where = ("--config", tmp_path / "conf")
    token = server_command("tokens", "create", "cy@corp.example", *where).stdout.strip()
    with sl.connect(f"{office.server.url}/;token={token}") as loom:
        assert loom.spark.sql("SELECT current_user()").first()[0]
        assert loom._link.query(server={}).server.tenant == "cy@corp.example"
        listed = server_command("tokens", "list", *where).stdout
        [token_id] = [line.split()[0] for line in listed.splitlines() if line.endswith("cy@corp.example")]
        kept = "".join(file.read_text() for file in (office.server.store / "tokens").iterdir())
        assert token[-64:] not in listed + kept

        assert server_command("tokens", "revoke", token_id, *where).returncode == 0
        time.sleep(2.1)
        with pytest.raises(sl.NotAllowedError, match="unknown or revoked"):
            loom.jobs()
        with pytest.raises(Exception, match="unknown or revoked"):
            loom.spark.range(1).collect()


def test_a_token_names_a_person_and_a_role(office):
    where = ("--store", office.server.store)
    token = server_command(
        "tokens", "create", "support", "--user", "ada", "--role", "reader", *where
    ).stdout.strip()
    assert caller_at(f"{office.server.url}/;token={token}") == ("support", "ada", "reader")
    listed = server_command("tokens", "list", *where).stdout
    assert ["reader", "ada", "support"] in [line.split()[-3:] for line in listed.splitlines()]
    # A release that knows no roles reads only the other fields, and must not take it for a writer's.
    file = office.server.store / "tokens" / f"{token.split('_')[1]}.json"
    earlier = {
        name: value for name, value in json.loads(file.read_text()).items() if name not in ("person", "role")
    }
    file.write_text(json.dumps(earlier))
    until(lambda: "unknown or revoked" in refusal(f"{office.server.url}/;token={token}"), 20)


def test_a_token_of_an_earlier_release_is_a_writers(office):
    token = f"sparkloom_{'1' * 12}_{'2' * 64}"
    record = {
        "id": "1" * 12,
        "tenant": "old",
        "sha256": hashlib.sha256(token.encode()).hexdigest(),
        "created_at": 1,
    }
    Store(str(office.server.store)).write_json(f"tokens/{record['id']}.json", record)
    assert caller_at(f"{office.server.url}/;token={token}") == ("old", "old", "writer")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("create", "../ada"), "name"),
        (("create", "sparkloom-coordinator"), "name"),
        (("create", "support", "--user", "a b"), "cannot name a person"),
        (("revoke", "../x"), "no such"),
    ],
)
def test_token_commands_refuse_bad_names(tmp_path, arguments, words):
    result = server_command("tokens", *arguments, "--store", tmp_path)
    assert result.returncode == 1 and words in result.stderr and len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_wrong_credentials_are_refused_in_a_line(office):
    url, token = office.server.url, office.token("ada")
    assert "needs a token" in refusal(url)
    for wrong in (token[:-1] + "01"[token[-1] == "0"], token[:22], token[10:], "..%2Fformat"):
        assert "unknown or revoked" in refusal(f"{url}/;token={wrong}")
    assert "signed in as ada" in refusal(f"{office.url('ada')};user_id=bob")
    assert "needs a token" in refusal(f"{url}/;user_id=ada;x-sparkloom-coordinator=guess")
    assert tenant_at(f"{office.url('ada')};user_id=ada") == "ada"


def test_the_token_may_come_from_the_environment(office, monkeypatch):
    monkeypatch.setenv("SPARK_CONNECT_AUTHENTICATE_TOKEN", office.token("bob"))
    assert tenant_at(office.server.url) == "bob"


def test_a_stock_session_works_with_a_token(office):
    url = f"sc://localhost:{office.server.port}/;token={office.token('ada')};user_id=ada"
    session = spark.SparkSession.builder.remote(url).create()
    assert tenant_at(session) == "ada"
    session.stop()


def test_a_session_id_leads_only_to_the_tenants_own_session(office):
    session = office["ada"].spark
    session.range(3).createOrReplaceTempView("private")
    with sl.connect(f"{office.url('bob')};session_id={session.session_id}") as bob:
        assert not bob.spark.catalog.tableExists("private")
    assert session.catalog.tableExists("private")


def test_a_proxys_header_counts_only_with_its_secret(office):
    def named(tenant, secret):
        return f"{office.server.url}/;user_id=;x-sparkloom-tenant={tenant};x-sparkloom-proxy-secret={secret}"

    assert tenant_at(named("ada", office.proxy_secret)) == "ada"
    assert "did not come from" in refusal(named("ada", "0" * 64))
    assert "needs a token" in refusal(named("ada", ""))
    for tenant in ("", "ada,bob", "sparkloom-coordinator"):
        assert "must name one tenant" in refusal(named(tenant, office.proxy_secret))
    claims = "x-sparkloom-person=cy;x-sparkloom-role=reader"
    assert caller_at(f"{office.url('bob')};x-sparkloom-tenant=ada;{claims}") == ("bob", "bob", "writer")
    proxied = named("support", office.proxy_secret)
    assert caller_at(proxied) == ("support", "support", "writer")
    assert caller_at(f"{proxied};{claims}") == ("support", "cy", "reader")
    assert "must name one person" in refusal(f"{proxied};x-sparkloom-person=cy,dee")
    assert "must name the role" in refusal(f"{proxied};x-sparkloom-role=Reader")


# 0.0.0.0 leads to this machine's own listeners, and yet is not loopback to the client.
@pytest.mark.parametrize("credential", ["authorization=Bearer%20abc", "x-sparkloom-proxy-secret=abc"])
def test_no_credential_goes_beyond_loopback_in_clear_text(office, credential):
    assert "clear text" in refusal(f"sc://0.0.0.0:{office.server.port}/;{credential}")


def test_a_token_beyond_loopback_takes_tls_unless_told(office, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "0.0.0.0")
    heard = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def listen():
            with listener.accept()[0] as caller:
                heard.append(caller.recv(4096))

        threading.Thread(target=listen, daemon=True).start()
        link = Link(f"sc://0.0.0.0:{listener.getsockname()[1]}/;token={office.token('ada')}")
        with pytest.raises(sl.UnreachableError, match="allow_cleartext"):
            link.query_once(2, server={})
        link.close()
    tls_handshake = b"\x16\x03"
    assert until(lambda: heard, 10)[0].startswith(tls_handshake)
    assert tenant_at(f"{office.url('ada').replace('127.0.0.1', '0.0.0.0')};allow_cleartext=true") == "ada"
