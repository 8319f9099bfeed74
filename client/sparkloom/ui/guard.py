"""Keeps the console to whoever has its secret, and out of the reach of other sites' pages."""

from __future__ import annotations

import hmac
import secrets

from flask import Flask, Response, abort, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    def __init__(self, app: Flask) -> None:
        self.secret = secrets.token_urlsafe(32)
        # A browser sends a cookie to every port of a host. Under a path that they cannot guess, the machine's
        # other servers never get ours.
        self.prefix = f"/{secrets.token_hex(8)}"
        app.config.update(
            SECRET_KEY=secrets.token_bytes(32),
            SESSION_COOKIE_NAME="sparkloom",
            SESSION_COOKIE_PATH=self.prefix,
            SESSION_COOKIE_SAMESITE="Strict",
            # Another site can point its own name at 127.0.0.1.
            TRUSTED_HOSTS=["127.0.0.1", "localhost"],
        )
        app.before_request(_admit)
        app.after_request(_with_headers)
        app.add_url_rule("/", "sign_in", self._sign_in, methods=["GET", "POST"])

    def _sign_in(self) -> ResponseReturnValue:
        if request.method != "POST":
            return render_template("sign_in.html", text="")
        # The whole address may have been pasted.
        given = request.form.get("secret", "").strip().rpartition("#")[2]
        if not hmac.compare_digest(given.encode(), self.secret.encode()):
            abort(403, "That is not this console's secret. It has a new one each time that it starts.")
        session["signed_in"] = True
        return redirect(url_for("jobs.listing"), 303)


def _admit() -> None:
    origin = f"http://{request.host}"
    if request.method not in ("GET", "HEAD") and request.origin != origin:
        abort(403, "Only the console's own pages can act on it.")
    if request.endpoint in ("sign_in", "static"):
        return
    # To a cookie, a page on another port is the same site.
    if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        abort(403, "Another site's page cannot open the console.")
    if not session.get("signed_in"):
        abort(401, "This browser has not signed in, or the console has been started again.")
    g.signed_in = True


def _with_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    if request.endpoint != "static":
        response.headers["Cache-Control"] = "no-store"
    return response
