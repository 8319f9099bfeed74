"""The console as a web application, and the server that runs it."""

from __future__ import annotations

import logging

import waitress
from flask import Blueprint, Flask, current_app, g, render_template, request
from flask.typing import ResponseReturnValue
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from sparkloom.loom import Loom
from sparkloom.ui import aliases, formats, functions, jobs, models, trying, usage, visits
from sparkloom.ui.guard import Guard
from sparkloom_protos import errors

_HOST = "127.0.0.1"
# An error takes the status and the heading of its nearest class here.
_PROBLEMS: dict[type, tuple[int, str]] = {
    errors.NotFoundError: (404, "Not found"),
    errors.NotAllowedError: (403, "Not allowed"),
    errors.UnreachableError: (503, "The server does not answer"),
    errors.PlanError: (400, "That cannot be done"),
    errors.DataError: (400, "That cannot be done"),
    errors.SparkloomError: (502, "The server reports a problem"),
}


class Console:
    def __init__(self, loom: Loom, port: int, *, is_local: bool) -> None:
        app = _application(loom)
        app.config["IS_LOCAL"] = is_local
        # It warns whenever a request waits for a thread, as each does while the server is away.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._server = waitress.create_server(
            app, host=_HOST, port=port, threads=8, max_request_body_size=4 * trying.MOST_BYTES
        )
        guard = Guard(app)
        _add_pages(app, guard.prefix)
        # A browser sends the part after # to no server.
        self.url = f"http://{_HOST}:{self._server.effective_port}/#{guard.secret}"

    def run(self) -> None:
        """Until Ctrl-C or SIGTERM."""
        self._server.run()


def _application(loom: Loom) -> Flask:
    app = Flask("sparkloom.ui")
    app.config.update(LOOM=loom, MAX_CONTENT_LENGTH=trying.MOST_BYTES, MAX_FORM_MEMORY_SIZE=trying.MOST_BYTES)
    app.jinja_options = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters.update(formats.FILTERS)
    app.jinja_env.globals.update(visits.HELPERS)
    app.register_error_handler(errors.SparkloomError, _our_error)
    app.register_error_handler(HTTPException, _http_error)
    return app


def _add_pages(app: Flask, prefix: str) -> None:
    app.before_request(visits.identify)
    every: list[Blueprint] = [each.pages for each in (jobs, models, aliases, trying, functions, usage)]
    for pages in every:
        app.register_blueprint(pages, url_prefix=prefix)


def _our_error(error: errors.SparkloomError) -> ResponseReturnValue:
    status, heading = next(_PROBLEMS[kind] for kind in type(error).__mro__ if kind in _PROBLEMS)
    if status == 503 and current_app.config["IS_LOCAL"]:
        return _problem(status, heading, "If the private local server has ended, run sparkloom ui again.")
    return _problem(status, heading, str(error) if error.option else error.problem)


def _http_error(error: HTTPException) -> ResponseReturnValue:
    too_large = isinstance(error, RequestEntityTooLarge)
    return _problem(error.code or 500, error.name, trying.TOO_LARGE if too_large else error.description or "")


def _problem(status: int, heading: str, text: str) -> ResponseReturnValue:
    # The frame of a page has links, and only someone who has signed in may learn those.
    template = "problem.html" if g.get("signed_in") else "sign_in.html"
    is_read = request.method == "GET"
    return render_template(template, status=status, heading=heading, text=text, is_read=is_read), status
