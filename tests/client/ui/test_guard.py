"""Who can reach a console. The other sites here are servers that the tests start on loopback."""

import http.client
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import psutil
import pytest

from tests.client.ui.browsing import Ui, press
from tests.servers import until


def fetch(ui, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(ui.origin).netloc, timeout=60)
    connection.request(
        method, path, headers={name.replace("_", "-"): value for name, value in headers.items()}
    )
    with connection.getresponse() as response:
        return response.status, str(response.headers) + response.read().decode()


@contextmanager
def other_site(html):
    cookies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, cookies
        server.shutdown()


def test_it_listens_on_loopback_alone(team):
    ui = team.uis["writer"]
    port, sockets = urlsplit(ui.url).port, psutil.Process(ui.process.pid).net_connections()
    assert [tuple(each.laddr) for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]


def test_without_the_secret_it_asks_for_that_and_tells_nothing(team, browser, visit):
    ui, prefix = team.uis["writer"], urlsplit(visit("writer").root).path
    for path in ("/jobs", prefix, prefix[:-1], f"{prefix}jobs", f"{prefix}/jobs", "/static/../guard.py"):
        status, text = fetch(ui, path)
        assert status in (401, 404) and prefix[:-1] not in text and "topics" not in text, path
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(ui.origin)
        for wrong in ("é", team.uis["reader"].url):
            page.get_by_label("Address or secret").fill(wrong)
            press(page, "Sign in")
            assert "not this console's secret" in page.inner_text("#problem") and not context.cookies()
        page.get_by_label("Address or secret").fill(f" {ui.url} ")
        press(page, "Sign in")
        assert page.inner_text("h1") == "Jobs"


def test_the_token_never_reaches_the_browser_nor_the_secret_an_address(team, browser):
    ui, token = team.uis["writer"], team.urls["writer"].partition("token=")[2]
    with browser.new_context() as context:
        page, sent = context.new_page(), []
        page.on("request", lambda request: sent.append(request.url.partition("#")[0]))
        page.goto(ui.url)
        page.wait_for_url("**/jobs")
        assert token not in page.content() + str(context.cookies())
        assert ui.url.partition("#")[2] not in str(sent) + page.url + str(context.cookies())
        assert page.evaluate("document.cookie") == ""


def test_a_cookie_works_only_in_its_console_and_from_its_pages(team, visit):
    page, ui = visit("writer"), team.uis["writer"]
    prefix = urlsplit(page.root).path
    [own], [readers] = page.context.cookies(), visit("reader").context.cookies()
    cookie, cancel = f"sparkloom={own['value']}", f"{prefix}jobs/{team.first.id}/cancel"
    assert fetch(ui, f"{prefix}jobs", Cookie=cookie)[0] == 200
    assert fetch(ui, f"{prefix}jobs", Cookie=f"sparkloom={readers['value']}")[0] == 401
    assert fetch(ui, f"{prefix}jobs", Cookie=cookie, Host="rebound.example")[0] == 400
    assert fetch(ui, "/", Host="rebound.example")[0] == 400
    for origin in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
        assert fetch(ui, cancel, "POST", Cookie=cookie, **origin)[0] == 403


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_another_sites_page_cannot_drive_it_even_if_it_knows_the_address(team, visit, host):
    """To a browser, the first host is the same site on another port, and the second is another site."""
    console = visit("writer")
    target = f"{console.root}models/router/aliases/production/rollback"
    html = f"""<iframe src="{target}"></iframe><a href="{target}">open</a>
        <form method="post" action="{target}"><input name="command" value="{"a" * 32}">
        <input name="changes" value="2"><button>send</button></form>"""
    with other_site(html) as (port, cookies):
        page = console.context.new_page()
        page.goto(site := f"http://{host}:{port}/")
        assert "Roll back" not in page.frames[1].content()
        read = "url => fetch(url, {credentials: 'include'}).then(answer => answer.text(), () => 'refused')"
        assert page.evaluate(read, target) == "refused"
        for selector in ("a", "button"):
            page.goto(site)
            with page.expect_navigation() as navigation:
                page.click(selector)
            assert navigation.value.status == 403 and "Roll back" not in page.content()
    assert set(cookies) == {None}
    assert team.loom.model("router@production").version == 2


def test_it_opens_a_browser_through_a_private_file_and_loads_no_torch(team, browser, tmp_path):
    (opener := tmp_path / "browser").write_text(
        f'#!/bin/sh\necho "$1" > {tmp_path}/a && mv {tmp_path}/a {tmp_path}/b\n'
    )
    opener.chmod(0o700)
    with Ui(team.urls["reader"], env={**os.environ, "BROWSER": str(opener)}) as ui:
        until((tmp_path / "b").exists)
        opened = (tmp_path / "b").read_text().strip()
        file = Path(url2pathname(urlsplit(opened).path))
        assert ui.url.partition("#")[2] not in opened and file.parent.stat().st_mode & 0o077 == 0
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(opened, wait_until="commit")
            page.wait_for_url("**/jobs")
            assert page.inner_text("h1") == "Jobs"
        assert not any("libtorch" in each.path for each in psutil.Process(ui.process.pid).memory_maps())
        assert ui.stop() == 0 and not file.exists()


def test_a_port_that_is_taken_and_a_missing_extra_are_said(team):
    def run(*flags, before="pass"):
        program = f"import sys; {before}; from sparkloom.cli import main; sys.exit(main())"
        command = [sys.executable, "-c", program, "ui", "--remote", team.urls["reader"], *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("--port", str(taken.getsockname()[1]))
    assert result.returncode == 7 and "Pass another --port" in result.stderr
    result = run(before="sys.modules['flask'] = None")
    assert result.returncode == 7 and "Install sparkloom[ui]" in result.stderr
