import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from cutlass_templates.bench.neighbours import others_may_use_gpu
from tests.processes import comes_true


def test_only_a_thread_that_may_be_at_work_forbids_a_capture(monkeypatch):
    with ThreadPoolExecutor(1) as executor:
        thread = executor.submit(threading.current_thread).result()
        monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), thread])
        started, done = threading.Event(), threading.Event()
        executor.submit(lambda: (started.set(), done.wait()))
        started.wait()
        was_busy = others_may_use_gpu()
        done.set()
        assert was_busy
        assert comes_true(lambda: not others_may_use_gpu())


def test_asking_keeps_nothing_of_the_callers_alive():
    def ask():
        held = threading.Event()
        others_may_use_gpu()
        return weakref.ref(held)

    gc.disable()
    try:
        assert ask()() is None
    finally:
        gc.enable()
