from urllib.parse import quote

import pytest

import sparkloom as sl
from tests.client.ui.browsing import Ui, chromium, chromium_path, follow, signed_in
from tests.routers import router


@pytest.mark.skipif(not chromium_path(), reason="needs Chromium")
def test_a_model_is_its_owners_whatever_the_owners_user_id(server):
    url, owners = f"{server.url}/;user_id=console-visitor", (" Zoë 名 ", "a/b&c#%")
    for number, owner in enumerate(owners):
        with sl.connect(f"{server.url}/;user_id={quote(owner, safe='')}") as loom:
            loom.upload(router(), name=f"lent.{number}", progress=False).share("console-visitor")
    with Ui(url, "--no-browser") as ui, chromium() as browser:
        page = signed_in(browser, ui)
        for number, owner in enumerate(owners):
            page.goto("models?shared=1")
            follow(page, f"{owner}/lent.{number}")
            follow(page, f"{owner}/lent.{number}:1")
            assert page.inner_text("h1").strip() == f"lent.{number}:1"
            assert page.get_by_text("Promote…").count() == 0
