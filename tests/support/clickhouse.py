"""A real ClickHouse server on this machine's loopback, and readers of its tables and of capture files."""

import contextlib
import hashlib
import http.client
import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import clean_environment, free_ports, wait_until
from support.product import ROOT

CACHE = Path(os.environ.get("MPLAN_CACHE", Path.home() / ".cache/mplan"))
BASE_TABLE = "dmi_training_tensors"
KINDS = (
    "tensors",
    "scalar_float",
    "scalar_int",
    "eval_phase_boundary",
    "iteration_metadata",
    "phase_metadata",
    "topology_manifest",
    "capture_topology",
)

# Beside `default`, who has no password.
USER = "researcher"
PASSWORD = "s3cret: 'pass' \"wörd\" &%"

CONFIG = """\
<yandex>
  <logger><level>warning</level><log>{folder}/server.log</log></logger>
  <listen_host>127.0.0.1</listen_host>
  <http_port>{server.port}</http_port>
  <tcp_port>{server.native_port}</tcp_port>
  <keep_alive_timeout>1</keep_alive_timeout>
  <path>{folder}/data/</path>
  <tmp_path>{folder}/data/tmp/</tmp_path>
  <user_files_path>{folder}/user_files/</user_files_path>
  <mark_cache_size>5368709120</mark_cache_size>
  <timezone>UTC</timezone>
  <users_config>{folder}/config.xml</users_config>
  <profiles><default><log_queries>1</log_queries></default></profiles>
  <query_log><database>system</database><table>query_log</table></query_log>
  <quotas><default/></quotas>
  <users>
    <default><password/>{access}</default>
    <{user}><password_sha256_hex>{digest}</password_sha256_hex>{access}</{user}>
  </users>
  {tls}
</yandex>
"""

ACCESS = "<networks><ip>127.0.0.1</ip></networks><profile>default</profile><quota>default</quota>"

TLS = """\
<https_port>{server.tls_port}</https_port>
<tcp_port_secure>{server.native_tls_port}</tcp_port_secure>
<openSSL><server>
  <certificateFile>{server.certificate}</certificateFile>
  <privateKeyFile>{server.folder}/key.pem</privateKeyFile>
  <verificationMode>none</verificationMode>
</server></openSSL>
"""


def _load_example():
    specification = importlib.util.spec_from_file_location("example", ROOT / "docs/examples/read_capture.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


# The tests read rows with the code that the manual gives to users.
_example = _load_example()
parse_native = _example.parse_native
read_capture = _example.read_capture
as_array = _example.as_array


def capture_environment(**variables):
    """Without the caller's own capture settings, or a proxy that would take requests off the loopback."""
    kept = {name: value for name, value in clean_environment().items() if not name.startswith("DMI_")}
    return kept | {"no_proxy": "*"} | {name: str(value) for name, value in variables.items()}


def table_name(kind, base=BASE_TABLE):
    return base if kind == "tensors" else f"{base}_{kind}"


def quote_name(name):
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def _find_server():
    """The program, and what it needs in its environment."""
    unpacked = CACHE / "clickhouse"
    if (unpacked / "usr/sbin/clickhouse-server").exists():
        # Some packages fill /lib, and others /usr/lib.
        libraries = os.pathsep.join(map(str, unpacked.glob("**/lib/*-linux-gnu")))
        return unpacked / "usr/sbin/clickhouse-server", {"LD_LIBRARY_PATH": libraries}
    program = shutil.which("clickhouse-server", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("needs clickhouse-server")
    return program, {"CLICKHOUSE_WATCHDOG_ENABLE": "0"}


class ClickHouse:
    """Use it in a `with`. Its data and its ports last over kill() and start()."""

    host = "127.0.0.1"

    def __init__(self, folder, tls=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port, self.native_port, self.tls_port, self.native_tls_port = free_ports(4)
        self.certificate = self.folder / "certificate.pem"
        self.process = None
        if tls:
            self._make_certificate()
        (self.folder / "config.xml").write_text(
            CONFIG.format(
                folder=self.folder,
                server=self,
                access=ACCESS,
                user=USER,
                digest=hashlib.sha256(PASSWORD.encode()).hexdigest(),
                tls=TLS.format(server=self) if tls else "",
            )
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _make_certificate(self):
        command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        names = ("-subj", "/CN=test", "-addext", f"subjectAltName=IP:{self.host}")
        files = ("-keyout", self.folder / "key.pem", "-out", self.certificate)
        subprocess.run([*command.split(), *names, *files], capture_output=True, check=True)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "output.log").read_text()
        with contextlib.suppress(OSError):
            return self.query("SELECT 1") == b"1\n"
        return False

    def _command(self):
        program, variables = _find_server()
        return [program, f"--config-file={self.folder / 'config.xml'}"], variables

    def start(self):
        command, variables = self._command()
        with open(self.folder / "output.log", "ab") as output:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | variables,
                stdout=output,
                stderr=output,
            )
        try:
            wait_until(self._answers)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        """The kernel goes on taking connections and requests, which the server sees afterwards."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @property
    def flags(self):
        return ("--dmi-db-host", self.host, "--dmi-db-port", str(self.port))

    def query(self, sql):
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port, timeout=120)) as connection:
            connection.request("POST", "/", sql.encode())
            response = connection.getresponse()
            body = response.read()
        assert response.status == 200, body.decode(errors="replace")
        return body

    def select(self, sql):
        """A dict for each row. Strings are text, but for the column `bytes`."""
        return list(parse_native(self.query(f"{sql} FORMAT Native")))

    def rows(self, kind="tensors", database="default", table=BASE_TABLE):
        return self.select(f"SELECT * FROM {quote_name(database)}.{quote_name(table_name(kind, table))}")


class Chdb(ClickHouse):
    """A current engine, without users, TLS or a native port."""

    def _command(self):
        if importlib.util.find_spec("chdb") is None:
            pytest.skip("needs chdb")
        return [sys.executable, Path(__file__).with_name("chdb_server.py"), self.folder, str(self.port)], {}


def manual_queries():
    """The queries of docs/capture.md by their headings. They ask about the model id `my-run`."""
    page = (ROOT / "docs/capture.md").read_text()
    return dict(re.findall(r"^### ([^\n]+)\n[^#]*?```sql\n(SELECT.*?)\n```", page, re.MULTILINE | re.DOTALL))


@contextlib.contextmanager
def closed_port():
    """A port that is ours, and refuses connections."""
    with socket.socket() as holder:
        holder.bind((ClickHouse.host, 0))
        yield holder.getsockname()[1]
