import pytest

from tests.system.faults.groups import GROUPS
from tests.system.faults.run import ROUND, fault_run
from tests.system.faults.streams import TRANSPORTS

# The model is replaced early, so that the replicas which start later must fetch the old version.
PLAN = ["replace_model", "lose_replies", "drop_connections", "kill_replica", "lose_replies", "kill_store"]
PLAN += ["drop_connections", "freeze_replica", "stop_replica", "lose_replies", "stop_store", "drop_connections"]


def test_every_session_ends_equal_to_one_long_call(tmp_path):
    assert set(PLAN) == set(ROUND)
    counts = fault_run(tmp_path, 40, PLAN)
    assert counts["sessions equal to one long call"] == 40
    assert counts["versions in use"] == 2
    assert counts["retries of steps that had been applied"] > 0
    assert all(counts[f"steps over {transport}"] for transport in TRANSPORTS)


def test_the_run_fails_on_a_store_that_forgets(tmp_path):
    with pytest.raises(AssertionError, match="unknown_session"):
        fault_run(tmp_path, 8, ["kill_store"], store_options=["--appendonly", "no"])


@pytest.mark.parametrize("kind", GROUPS)
def test_no_answered_step_is_lost_in_a_failover(tmp_path, kind):
    counts = fault_run(tmp_path, 24, [*GROUPS[kind].FAULTS, "kill_replica"], kind=kind)
    assert counts["sessions equal to one long call"] == 24 and counts["tries that failed"]
