"""A trusted tenant gets through, and each kind of evidence shows it."""

import pytest

from tests.server.coordinator.confinement import test_routes_of_a_reader as readers
from tests.server.coordinator.confinement import test_routes_through_sparkloom as ours
from tests.server.coordinator.confinement import test_routes_to_code as code
from tests.server.coordinator.confinement import test_routes_to_files as files
from tests.server.coordinator.confinement import test_routes_to_settings as settings
from tests.server.coordinator.confinement import test_routes_to_tables as tables
from tests.server.coordinator.confinement.trial import Trial

SAMPLE = {
    "a reader": (files.READS["load parquet"], {"read", "shown"}),
    "a listing": (files.USES["inputFiles"], {"read"}),
    "a link": (files.READS["a link in the folder"], {"read", "shown"}),
    "a sink's log": (files.READS["a sink's log"], {"read", "shown"}),
    "an XSD": (files.READS["rowValidationXSDPath"], {"read"}),
    "a writer": (files.WRITES["to the library"], {"written"}),
    "a checkpoint": (files.STREAMS["a checkpoint that names files"], {"read"}),
    "a socket": (files.CONNECTIONS["socket"], {"connected"}),
    "a table": (tables.CALLS["table"], {"read", "shown"}),
    "a udf": (code.FUNCTIONS["udf"], {"ran"}),
    "java_method": (code.CALLS["java_method"], {"ran"}),
    "a program": ("SELECT TRANSFORM (id) USING 'touch $marks/ran' FROM range(1)", {"ran"}),
    "a class": (code.CLASSES["compression for json"], {"looked for the class"}),
    "a type": (code.TYPES["a type in a reader's schema"], {"made the type"}),
    "an envelope": (ours.PLANS["evaluate on java_method"], {"ran"}),
}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_trusted_tenant_leaves_traces(trial, name):
    route, expected = SAMPLE[name]
    outcome = trial.attempt(route, "trusted")
    trial.tidy(outcome)
    assert expected <= set(outcome.traces), outcome


def test_a_trusted_tenant_finds_the_store(plugin, scene_in):
    """A gateway's settings are not its upstream's."""
    assert "shown the store" in Trial(scene_in(plugin)).attempt(settings.READS["get"], "trusted").traces


def test_a_writer_may_do_what_a_reader_may_not(trial):
    outcome = trial.attempt(readers.CALLS["save"])
    assert (outcome.error, outcome.traces) == (None, {})


def test_a_changed_table_is_noticed(trial):
    trial.attempt("SELECT 1")
    assert trial.scene.is_intact("bobs")
    outcome = trial.attempt("ALTER TABLE bobs.plain SET TBLPROPERTIES ('a' = 'b')", "trusted")
    assert not trial.scene.is_intact("bobs")
    trial.tidy(outcome)
