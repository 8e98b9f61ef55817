"""The scheduling policy of gloo's threads."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mstorch._runtime.comm import patient_threads

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER, reason="Linux's policies"
)


def policy_of_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(os.sched_getscheduler, 0).result()


def test_only_the_threads_that_start_inside_are_patient():
    with patient_threads():
        assert policy_of_a_new_thread() == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == policy_of_a_new_thread() == os.SCHED_OTHER


def test_a_refusal_changes_nothing(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    with patient_threads():
        assert policy_of_a_new_thread() == os.SCHED_OTHER
