from circlet.utils.parallel import resolve_thread_count


def test_resolve_thread_count_limits_only_default_by_environment(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = resolve_thread_count(None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (resolve_thread_count(None), resolve_thread_count(-1), resolve_thread_count(3)) == (1, cores, 3)
