import os
import platform
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpcalib as gc
from gpcalib.samplers import tempering
from tests.reference import Linear, close


def study(beam, beam_model, **options):
    ranking = gc.select_responses(beam_model, beam.plan, size=1, replicates=40, **options)
    return ranking.to_frame()["criterion"].to_numpy()


def test_workers_do_not_change_the_result(beam, beam_model, two_threads):
    with ThreadPoolExecutor(1) as alone:
        close(study(beam, beam_model, executor=alone), study(beam, beam_model), 1e-6)


def test_a_dask_cluster_that_loses_a_worker_gives_the_local_result(beam, beam_model):
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        pids, executor = set(client.run(os.getpid).values()), client.get_executor(pure=False)
        submit, once, ended = executor.submit, threading.Lock(), []

        def end_a_worker(_):
            if once.acquire(blocking=False):
                ended.append(pids.pop())
                os.kill(ended[0], signal.SIGKILL)

        def watched(task):
            future = submit(task)
            future.add_done_callback(end_a_worker)
            return future

        executor.submit = watched
        found = study(beam, beam_model, executor=executor)
        assert ended[0] not in client.run(os.getpid).values()
    close(found, study(beam, beam_model), 1e-6)


def test_ctrl_c_stops_the_workers_within_a_few_sweeps(two_threads, monkeypatch, request):
    problem, sweep, sweeps = Linear(6, noise=1e-6, sd=1e-6), tempering._sweep, []

    def interrupting(*arguments):
        sweeps.append(threading.current_thread())
        if len(sweeps) == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return sweep(*arguments)

    monkeypatch.setattr(tempering, "_sweep", interrupting)
    # A shell starts background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        gc.select_responses(problem.model, problem.x, size=2, replicates=1000)
    assert len(sweeps) < 40  # the whole call takes thousands
    assert not any(thread.is_alive() for thread in sweeps)


def test_importing_loads_nothing_optional():
    program = "import sys; from gpcalib import *; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert not {"matplotlib", "arviz", "dask", "distributed"} & set(loaded.stdout.split())
    assert not loaded.stderr


UNTOUCHED = """
import ctypes, random, warnings, numpy, torch, botorch.models, pyro

def mapped():
    # glibc maps a large block afresh only until its threshold has been raised.
    class Info(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in "a b c count e f g h i j".split()]
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = Info
    before, block = libc.mallinfo2().count, torch.empty(20 * 2**20, dtype=torch.uint8)
    kept.append(block)
    return libc.mallinfo2().count - before

def state():
    generators = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    settings = torch.get_default_dtype(), torch.get_num_threads()
    return generators, random.getstate(), settings, pyro.infer.is_validation_enabled(), mapped()

kept = []
before = state()
from gpcalib import *
assert state() == before
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc about its allocator")
def test_importing_changes_nothing_in_the_process():
    assert subprocess.run([sys.executable, "-c", UNTOUCHED]).returncode == 0
