"""A server's /metrics, as Prometheus's own parser reads it."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

AMOUNTS = ("rows", "failed_rows", "truncated_rows")


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as page:
        families = text_string_to_metric_families(page.read().decode())
    return [sample for family in families for sample in family.samples]


def matching(samples, name, **labels):
    return [each for each in samples if each.name == name and labels.items() <= each.labels.items()]


def counters(samples, **labels):
    """The rows, and those that failed and were cut."""
    names = (f"sparkloom_prediction_{amount}_total" for amount in AMOUNTS)
    return tuple(sum(each.value for each in matching(samples, name, **labels)) for name in names)


def predictions(usage):
    """The same by model, from one tenant's usage."""
    return {each["model"]: tuple(each[amount] for amount in AMOUNTS) for each in usage["predictions"]}
