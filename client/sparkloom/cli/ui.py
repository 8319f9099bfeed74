"""`sparkloom ui`."""

from __future__ import annotations

import html
import tempfile
import threading
import webbrowser
from pathlib import Path

from sparkloom.cli import console
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.display.tracking import optional_module
from sparkloom_protos.errors import SetupError

_EXAMPLES = """\
sparkloom ui --remote sc://spark.example.com:15002
sparkloom ui --port 8765 --no-browser"""


def add_commands(root: Parser) -> None:
    parser = root.command("ui", ui, examples=_EXAMPLES)
    parser.add_argument("--port", type=port, help="On this machine's loopback. By default, any free one.")
    parser.add_argument("--no-browser", action="store_true", help="Only prints the console's address.")


def port(text: str) -> int:
    if not 0 <= int(text) < 2**16:
        raise ValueError
    return int(text)


def ui(arguments: Arguments) -> None:
    """Open a web console of your jobs, models, functions and usage."""
    serving = optional_module("sparkloom.ui.serving", "ui")
    loom, wanted = console.loom_of(arguments), getattr(arguments, "port", 0)
    try:
        served = serving.Console(loom, wanted, is_local=console.is_local(arguments))
    except OSError as error:
        raise SetupError(f"Cannot listen on port {wanted} ({error.strerror}). Pass another --port.") from None
    console.show(arguments, {"url": served.url}, served.url, indent=None)
    if "quiet" not in arguments:
        console.say("Whoever has this address can act as you from this machine. Ctrl-C stops the console.")
    if "no_browser" not in arguments:
        _open(served.url, Path(arguments.resources.enter_context(tempfile.TemporaryDirectory())))
    served.run()


def _open(url: str, private: Path) -> None:
    """Through a file, since the machine's other users can read a browser's command line."""
    page = private / "sparkloom.html"
    page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">')
    # Some browsers hold their caller until they end.
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
