"""What a gateway makes of executors that it cannot set up."""

import sparkloom as sl
from sparkloom.doctor import diagnose
from tests.faults.recipe import Outcome, train


def test_executors_that_cannot_connect_to_each_other_train_in_waves(url_of, undisturbed, change_executors):
    change_executors(env={"GLOO_SOCKET_IFNAME": "absent0"})
    with sl.connect(url_of("apart")) as loom:
        outcome = Outcome(train(loom))
    outcome.assert_same(undisturbed)
    assert "through the store: executors cannot reach each other" in outcome.notes


def test_doctor_names_the_package_that_executors_lack(url_of, change_executors):
    change_executors(lacking=["sparkloom_server"])
    failed = diagnose(url_of("lacking"))[-1]
    assert (failed.name, failed.ok) == ("executors", False)
    assert "lacks the Python package 'sparkloom_server'" in failed.detail
    assert "sparkloom[server]" in failed.fix
