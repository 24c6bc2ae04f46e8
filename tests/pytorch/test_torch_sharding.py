"""DTensors and FSDP2, with two gloo ranks on the loopback interface. The checks are in sharded_checks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

MAIN = [
    "a_sharded_row_is_gathered",
    "a_recurrence_is_sharded_along_batch_or_heads_and_never_time",
    "a_mean_loss_counts_the_targets_of_all_ranks",
    "a_plain_tensor_beside_a_dtensor_is_refused",
    "fsdp_trains_as_one_process_does",
    "a_checkpoint_resumes_on_two_ranks_and_loads_in_one",
]
MORE = [
    "elementwise_ops_stay_sharded",
    "a_reduction_keeps_the_other_axes_sharded",
    "parts_of_rows_and_groups_are_gathered",
    "every_rank_draws_as_one_process_does",
    "a_linear_head_shards_its_tokens_and_gathers_its_weight",
    "with_every_target_ignored_the_gradients_are_zero",
    "a_half_loss_is_summed_in_float32",
    "a_mesh_of_two_dims",
    "second_derivatives_are_those_of_one_process",
    "a_compiled_function_takes_dtensors",
    "partial_sums_are_added_first",
    "replicas_round_alike_and_shards_do_not",
]


@pytest.mark.parametrize(
    "checks", [pytest.param(MAIN, id="main"), pytest.param(MORE, id="more", marks=pytest.mark.slow)]
)
def test_two_ranks_agree_with_one_process(tmp_path, checks):
    command = [sys.executable, Path(__file__).with_name("sharded_checks.py"), tmp_path, *checks]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    ranks = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert [list(rank) for rank in ranks] == [checks] * 2, done.stderr
    failures = [traceback for rank in ranks for traceback in rank.values() if traceback]
    assert not failures, "\n".join(failures)
