import itertools

import numpy as np
import pytest

from tests.examples.scripts import load, run

REBER = "--tasks", "embedded-reber", "--trials", 3


@pytest.mark.slow
def test_a_trial_that_runs_out_of_sequences_is_reported_as_unsolved(capsys):
    output = run("lstm_1997", capsys, "--trials", 1, "--limit", 256, "--jobs", 1)
    assert output.count("0 of 1 trials solved") == output.count("each trial: unsolved") == 3
    assert "74,000 sequences, 93 weights" in output


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [([], 0.0, 2000), ([0.0] * 1999 + [0.04], 0.0, 4000), ([], 0.02, None), ([], np.nan, None)],
    ids=["right at once", "one miss", "mean too high", "nan"],
)
def test_the_criterion_needs_2000_good_sequences_in_a_row(first, later, expected):
    errors = itertools.chain(first, itertools.repeat(later))
    count = load("lstm_1997")["count_until_solved"]
    assert count(lambda: [next(errors)], limit=5000, largest=0.04, mean=0.01) == expected


@pytest.mark.parametrize(
    ("task", "paper"), [("embedded-reber", 8440), ("adding", 74_000), ("temporal-order", 31_390)]
)
@pytest.mark.slow
def test_the_first_trial_needs_under_half_the_papers_sequences(capsys, task, paper):
    options = "--tasks", task, "--trials", 1, "--limit", paper // 2, "--jobs", 1
    assert "1 of 1 trials solved" in run("lstm_1997", capsys, *options)


@pytest.mark.slow
def test_one_process_several_and_a_dask_cluster_give_equal_results(capsys):
    distributed = pytest.importorskip("distributed")
    alone = run("lstm_1997", capsys, *REBER, "--jobs", 1)
    assert "3 of 3 trials solved" in alone
    assert run("lstm_1997", capsys, *REBER, "--jobs", 2) == alone

    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health pages, on loopback too
    )
    with cluster, distributed.Client(cluster) as client:
        with distributed.get_task_stream(client) as stream:
            assert run("lstm_1997", capsys, *REBER, "--dask", cluster.scheduler_address) == alone
        assert stream.data, "no trial ran on the cluster"
