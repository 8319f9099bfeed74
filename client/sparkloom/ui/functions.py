"""The pages about what SQL and programs can call: lasting functions and endpoints."""

from __future__ import annotations

from flask import Blueprint, render_template

from sparkloom.options.inference import template_columns
from sparkloom.production import function_row
from sparkloom.ui.visits import ask, given, page
from sparkloom_protos.columns import quoted
from sparkloom_protos.v1.production_pb2 import FunctionInfo

pages = Blueprint("functions", __name__)

_PAGE = 25


@pages.get("/functions")
def listing() -> str:
    found = ask(functions={"search": given("search"), "page": page(_PAGE)}).functions
    shown = [(each, function_row(each)["options"], _sql(each)) for each in found.functions]
    return render_template("functions.html", functions=shown, page=found.page)


@pages.get("/endpoints")
def endpoints() -> str:
    [total] = ask(usage={"page": {"size": 0}}).usage.usage
    spent = {each.name: each for each in total.endpoints}
    return render_template("endpoints.html", endpoints=ask(endpoints={}).endpoints.endpoints, spent=spent)


def _sql(function: FunctionInfo) -> str:
    columns = [name.replace("`", "") for name in template_columns(function.options)]
    # Spark replaces a ${variable} even between backticks, and nothing escapes it.
    arguments = (
        "your_column" if "${" in name else quoted(name) for name in columns or function.model.input_columns
    )
    return f"SELECT *, {function.name}({', '.join(arguments)}) AS prediction FROM your_table"
