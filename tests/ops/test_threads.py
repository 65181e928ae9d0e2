from unittest.mock import patch

import pytest

from egoground.ops.cpu.threads import run_jobs


@pytest.mark.parametrize("thread_count", [1, 3])
def test_run_jobs_runs_each_job_once_and_propagates_errors(thread_count):
    results = []
    with patch("torch.get_num_threads", return_value=thread_count):
        run_jobs(lambda job_index, scale: results.append(job_index * scale), 50, 2)
        with pytest.raises(ZeroDivisionError):
            run_jobs(lambda job_index: 1 / (job_index - 7), 50)
    assert sorted(results) == list(range(0, 100, 2))
