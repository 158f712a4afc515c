"""The limit on BLAS threads."""

from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from scalable_fa.engine.system.blas import blas_threads


def threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def limited():
    with blas_threads():
        return threads()


def test_a_task_can_set_the_limit_after_the_main_thread_has():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        before = threads()
        assert pool.submit(limited).result() <= {1}
        assert threads() == before
