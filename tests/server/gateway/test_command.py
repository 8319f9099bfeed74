"""Starting a gateway: TLS on both sides, and what it refuses."""

import pytest

import sparkloom as sl
from sparkloom.doctor import diagnose
from tests.server.coordinator.tenancy.office import server_command
from tests.server.coordinator.tenancy.test_nginx import CLIENT, nginx
from tests.server.tasks.text.text_models import tagger
from tests.servers import Gateway, running

MANAGED_SERVICE = """
server {
    listen 443 ssl http2;
    listen 8443 ssl http2;
    ssl_certificate /etc/sparkloom/tls.crt;
    ssl_certificate_key /etc/sparkloom/tls.key;
    client_max_body_size 0;
    grpc_buffer_size 64k;
    if ($http_x_cluster_id != blue) { return 403; }
    location / { grpc_pass 127.0.0.1:15002; }
}
"""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "--upstream sc://host:port"),
        (("--upstream=http://127.0.0.1/;token=hush-hush",), "looks like"),
        (("--upstream={}", "--host=0.0.0.0"), "spark.sparkloom.authentication"),
        (("--upstream={}", "--conf=spark.master=local"), "cannot set spark.master"),
        (("--upstream={}", "--tls-cert=tls.crt"), "both --tls-cert and --tls-key"),
        (("--upstream={}/;token=hush-hush",), "does not accept the gateway's token"),
        (("--upstream={}", "--upstream-token-command=sh -c 'echo hush >&2; exit 3'"), "ended with status 3"),
        (
            ("--upstream={}/;token=hush", "--upstream-token-command=echo hush"),
            "take it out of the upstream's",
        ),
        (("--upstream={}", "--upstream-token-header=x-auth"), "needs --upstream-token-file or"),
    ],
)
def test_a_wrong_start_is_refused_in_a_line(upstream, tmp_path, arguments, words):
    given = [each.format(upstream.url) for each in arguments]
    result = server_command("gateway", "--port=0", "--store", tmp_path, *given)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and words in line and "hush" not in line


def test_tls_from_clients_and_with_a_token_and_a_header_to_the_upstream(upstream, upstream_token, tmp_path):
    with nginx(MANAGED_SERVICE, upstream.port, "") as (run, service, _):
        [certificate] = run.args
        gateway = Gateway(
            tmp_path,
            f"{service};token={upstream_token};x-cluster-id=blue",
            *(f"--tls-cert={certificate}", f"--tls-key={certificate.with_suffix('.key')}"),
            env={"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificate)},
        )
        with running(gateway):
            url = f"{gateway.url}/;user_id=cy;x-cluster-id=red"
            answers = run(CLIENT, tagger(), f"{url};use_ssl=true", url)
    assert answers == [["cy", "cy", 3_000_000], "UnreachableError"]


def test_a_server_without_the_plugin_or_a_gateway_gives_one_line(upstream, upstream_token):
    url = f"{upstream.url}/;token={upstream_token}"
    with pytest.raises(sl.SetupError, match=r"^[^\n]*not have the Sparkloom plugin[^\n]*--print-conf`\.$"):
        sl.connect(url)
    assert diagnose(url)[-1].name == "plugin"
