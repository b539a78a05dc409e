"""How the capture store reaches ClickHouse: ports, TLS and passwords."""

import base64
import contextlib

import pytest

from support.capture_rank import Refused, relay
from support.capture_site import (
    Site,
    assert_same,
    mcapture,
    numbered,
)
from support.clickhouse import (
    PASSWORD,
    USER,
    ClickHouse,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("clickhouse"), tls=True) as started:
        yield started


@pytest.fixture
def site(server, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(server, tmp_path, stack)


def test_the_native_port_leads_to_the_http_port(site):
    rank = site.rank(port=site.server.native_port)
    rank.begin()
    assert rank.open().add("scalar_int", numbered([1])).close()["sent"] == 1
    assert site.rows() == numbered([1])


def test_a_forwarded_native_port_gets_advice(site):
    advice = f"set --dmi-db-port to .* http_port, which is {site.server.port}"
    with relay(site.server.native_port) as port, pytest.raises(Refused, match=advice):
        site.rank(port=port).begin()


@pytest.mark.parametrize(
    ("port", "changes", "advice"),
    [
        ("native_tls_port", {}, "native protocol's port.*set --dmi-db-port to the server's https_port"),
        ("port", {}, "does not speak TLS; set --dmi-db-port"),
        ("tls_port", {"ca_file": ""}, "cannot trust .*--dmi-db-ca-file"),
        ("tls_port", {"user": USER}, f"refuses the user `{USER}`.*DMI_DB_PASSWORD"),
    ],
    ids=["native", "plain", "authority", "password"],
)
def test_a_wrong_connection_is_refused_with_what_to_change(site, port, changes, advice):
    settings = {"port": getattr(site.server, port), "tls": True, "ca_file": site.server.certificate}
    with pytest.raises(Refused, match=advice):
        site.rank(**settings | changes).begin()


def test_a_plain_port_that_sits_on_the_handshake_is_refused_too(site):
    with relay(site.server.port) as port, pytest.raises(Refused, match="does not speak TLS"):
        site.rank(port=port, tls=True, patience=500).begin()


def test_a_frozen_port_is_not_taken_for_a_plain_one(site):
    rank = site.rank(port=site.server.tls_port, tls=True, ca_file=site.server.certificate, patience=500)
    with site.server.frozen():
        rank.begin()
    assert "does not answer" in rank.errors


def test_the_authority_may_come_from_the_environment(site):
    variables = {"SSL_CERT_FILE": site.server.certificate}
    rank = site.rank(port=site.server.tls_port, tls=True, variables=variables)
    rank.begin()
    assert rank.errors == ""


def test_a_tls_port_without_tls_gets_a_hint(site):
    rank = site.rank(port=site.server.tls_port)
    rank.begin()
    assert "add --dmi-db-secure" in rank.errors


@pytest.mark.parametrize("form", ["variable", "{}", "{}\n", "\ufeff{}\r\n \r\n"], ids=ascii)
def test_tls_with_a_password_that_is_written_nowhere(site, tmp_path_factory, form):
    variables = {"DMI_DB_PASSWORD": PASSWORD}
    if form != "variable":
        variables = {"DMI_DB_PASSWORD_FILE": tmp_path_factory.mktemp("secret") / "password"}
        variables["DMI_DB_PASSWORD_FILE"].write_bytes(form.format(PASSWORD).encode())
    settings = {"variables": variables, "user": USER, "tls": True, "ca_file": site.server.certificate}
    rank = site.rank(port=site.server.tls_port, capture_dir=site.folder / "files", **settings)
    rank.begin()
    rank.open().add("scalar_int", numbered([1])).close()
    site.leave_in_spool("scalar_int", numbered([2]), **settings)

    send = ("send", site.spool, "--dmi-db-port", site.server.tls_port)
    wrong = mcapture(*send, status=1, DMI_DB_PASSWORD=f"{PASSWORD}!")
    assert "refuses the user" in wrong.stderr
    written = [path.read_bytes() for path in site.folder.rglob("*") if path.is_file()]
    right = mcapture(*send, **variables)
    assert_same(site.rows(), numbered([1, 2]))
    written += [path.read_bytes() for path in site.server.folder.glob("*.log")]
    written.append((wrong.stdout + wrong.stderr + right.stdout + right.stderr).encode())
    for secret in (b"s3cret", base64.b64encode(f"{USER}:{PASSWORD}".encode())):
        assert not any(secret in contents for contents in written)
