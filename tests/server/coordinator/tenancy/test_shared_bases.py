"""Two tenants' adapters of the same two bases, of which one is public."""

import peft
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.store import Store
from tests.comparing import near
from tests.server.coordinator.tenancy.fake_hub import GATED, OPEN
from tests.server.coordinator.tenancy.office import HUB_TOKEN, train
from tests.server.inference.metering.scraping import predictions
from tests.servers import until
from tests.topics import tiny_classifier, tiny_encoder

TENANTS, TEXTS = ("lora-one", "lora-two"), ["cat dog", "ada likes paris", "rome"]
BASES = {"open": (OPEN, tiny_classifier, {}), "gated": (GATED, tiny_encoder, {"token": HUB_TOKEN})}


@pytest.fixture(scope="module")
def models(office):
    jobs = {
        (tenant, name): train(
            office[tenant], base, name=name, lora=sl.LoRA(r=rank), optimizer=sl.AdamW(lr=0.05), **token
        )
        for rank, tenant in enumerate(TENANTS, 2)
        for name, (base, _, token) in BASES.items()
    }
    return {key: job.wait(timeout=300, progress=False) for key, job in jobs.items()}


@torch.no_grad()
def with_peft(base, adapter):
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    inputs = transformers.AutoTokenizer.from_pretrained(base)(TEXTS, padding=True, return_tensors="pt")
    return peft.PeftModel.from_pretrained(plain, adapter).eval()(**inputs).logits.tolist()


def test_each_adapter_gives_its_own_answers_and_is_counted_for_its_tenant(office, models, tmp_path):
    expected = {
        key: with_peft(BASES[key[1]][1](), model.download(tmp_path / model.id, adapter=True, progress=False))
        for key, model in models.items()
    }
    assert expected[TENANTS[0], "open"] != near(expected[TENANTS[1], "open"])
    for key, model in 2 * list(models.items()):
        assert [each["logits"] for each in model.predict(TEXTS, logits=True)] == near(expected[key])
    counted = {f"{name}:1": (2 * len(TEXTS), 0, 0) for name in BASES}
    until(lambda: all(predictions(office[each].usage()[0]) == counted for each in TENANTS))

    models[TENANTS[0], "open"].share(TENANTS[1])
    loom, keys = office[TENANTS[1]], [(each, "open") for each in TENANTS]
    both = [loom.model(f"{TENANTS[0]}/open"), models[keys[1]]]
    rows = loom.spark.createDataFrame(zip(TEXTS), "text string").coalesce(1)
    columns = rows.select(*(each("text", logits=True).logits for each in both)).toArrow().columns
    assert [each.to_pylist() for each in columns] == near([expected[key] for key in keys])


def test_a_host_has_one_copy_of_a_public_base_and_one_for_each_tenant_of_another(office, models):
    store = Store(str(office.server.store))
    copies = {name: set() for name in BASES}
    for (tenant, name), model in models.items():
        files = Namespaces(store).of(tenant).model(model.id).model_spec.files
        assert {each for each in files if files[each].is_public is True} == (
            {"model.safetensors"} if name == "open" else set()
        )
        copies[name].add((cached_folder(store, files) / "model.safetensors").stat().st_ino)
    assert {name: len(each) for name, each in copies.items()} == {"open": 1, "gated": 2}
