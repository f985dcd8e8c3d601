"""Julia shares the process with Python, and Python should not notice."""

import signal
import sys

import pytest

from support.processes import finish, python, run, scratch_cache, script, started, wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's signals")


@pytest.mark.host_independent
def test_import_starts_nothing(tmp_path):
    python(
        """
        assert not {"torch", "jax", "juliacall", "rattler", "tqdm"} & set(sys.modules)
        assert "hotloop-julia" not in [thread.name for thread in threading.enumerate()]
        """,
        HOTLOOP_CACHE=tmp_path / "cache",
    )
    assert not (tmp_path / "cache").exists()


def test_first_calls_may_come_from_several_threads_at_once():
    python("""
        from_threads(lambda i: [gradient(pairs=1 + 7 * n, dim=2 + i) for n in range(20)], count=4)
        losses = from_threads(lambda _: new_agent().update(50)["critic_loss"])
        assert all(np.array_equal(losses[0], other) for other in losses)
        gradient()
    """)


def test_ctrl_c_stops_training_and_a_later_call_works():
    command = script("""
        agent = new_agent()
        agent.update(1)
        try:
            print("training", flush=True)
            while True:
                agent.update(1_000_000)
        except KeyboardInterrupt:
            assert np.isfinite(agent.update(2)["critic_loss"]).all()
    """)
    with started(*command) as process:
        wait_for(process.stdout, "training")
        process.send_signal(signal.SIGINT)
        finish(process)


@linux_only
def test_ctrl_c_is_not_lost_while_julia_starts():
    # A helper process sends it, since juliacall holds the GIL, once Julia catches SIGSEGV.
    python("""
        import subprocess
        from hotloop._host import _choice
        hotloop._toolchain.precompile(_choice.choose(os.environ["HOTLOOP_HOST"]).julia)
        sender = subprocess.Popen([sys.executable, "-c", '''if True:
            import os, re, signal, time
            def caught():
                status = open(f"/proc/{os.getppid()}/status").read()
                return int(re.search(r"SigCgt:\\\\s*(\\\\w+)", status)[1], 16) >> 10 & 1
            print(flush=True)
            while not caught():
                time.sleep(0.001)
            time.sleep(0.02)
            os.kill(os.getppid(), signal.SIGINT)
        '''], stdout=subprocess.PIPE)
        sender.stdout.readline()
        try:
            gradient()
            sender.wait()
            sys.exit("the interrupt was lost")
        except KeyboardInterrupt:
            gradient()
    """)


def test_handlers_from_before_start_up_still_run():
    python("""
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2]
        seen = []
        for number in numbers:
            signal.signal(number, lambda number, frame: seen.append(number))
        from_threads(lambda _: gradient(), count=1)
        for number in numbers:
            os.kill(os.getpid(), number)
            time.sleep(0.05)
        assert seen == numbers, seen
    """)


def test_sigterm_ends_the_process_quietly():
    with started(*script("gradient(); print('ready', flush=True); input()")) as process:
        wait_for(process.stdout, "ready")
        process.terminate()
        process.wait()
        assert "signal" not in finish(process, -signal.SIGTERM).stderr.lower()


@pytest.mark.slow
def test_sigchld_handler_outlives_enzymes_child(tmp_path):
    python(
        """
        import subprocess
        seen = []
        signal.signal(signal.SIGCHLD, lambda *_: seen.append(True))
        gradient(dim=11)
        seen.clear()
        subprocess.run([sys.executable, "-c", ""], check=True)
        time.sleep(0.1)
        assert seen
        """,
        **scratch_cache(tmp_path, depots=True),
    )


# Each thread compiles many programs, so Julia collects garbage while the others run.
COLLECT = "from_threads(lambda i: [new_agent().update(1) for _ in range(15)])"


def test_a_users_plain_pytest_passes(tmp_path):
    (tmp_path / "test_user.py").write_text(script(f"def test_threads(): {COLLECT}")[-1])
    code = f"import pytest; assert pytest.main(['-W', 'error']) == 0; {COLLECT}"
    assert "1 passed" in python(code, cwd=tmp_path).stdout


def test_faulthandler_may_be_switched_after_start_up():
    result = python(
        f"""
        gradient()
        for switch in (faulthandler.disable, faulthandler.enable, enable, disable):
            switch()
            {COLLECT}
        assert faulthandler.is_enabled()
        """,
        first="import faulthandler; from faulthandler import disable, enable; enable()",
    )
    assert "Fatal Python error" not in result.stderr


def test_code_that_saves_and_restores_every_handler_leaves_julias():
    python(
        f"""
        import signal
        gradient()
        for number in signal.valid_signals() - {{signal.SIGKILL, signal.SIGSTOP}}:
            if (handler := signal.getsignal(number)) is not None:
                signal.signal(number, handler)
        {COLLECT}
        """
    )


@pytest.mark.parametrize("order", ["before", "after"])
def test_torch_jax_and_ssl_may_be_imported(order):
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    imports = "import ssl, torch, jax"
    python(
        f"""
        gradient()
        {imports}
        ssl.create_default_context()
        assert (torch.ones(64, 64) @ torch.ones(64, 64)).sum() == 64**3
        assert torch.linalg.det(2 * torch.eye(3)) == 8
        assert jax.jit(lambda x: x @ x)(jax.numpy.ones(4)) == 4
        new_agent().update(2)
        """,
        first=imports if order == "before" else "",
    )


def test_children_work_and_a_forked_one_gets_a_clear_error(tmp_path):
    source = script("""
        import multiprocessing, subprocess

        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(1) as early:
                agent = new_agent()
                agent.update(1)
                early.apply(gradient)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(gradient)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.apply(abs, [-1]) == 1
            assert subprocess.run(["sh", "-c", "exit 5"]).returncode == 5

            if (child := os.fork()) == 0:
                for call in (gradient, lambda: agent.update(1)):
                    try:
                        call()
                    except hotloop.HotloopError as error:
                        print(error)
                sys.exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            agent.update(1)
    """)[-1]
    (tmp_path / "forks.py").write_text(source)
    assert run(sys.executable, tmp_path / "forks.py").stdout.count('get_context("spawn")') == 2


@pytest.mark.parametrize(
    "work",
    [
        pytest.param("agent.update(1_000_000)", id="training"),
        pytest.param("gradient(dim=next(sizes))", id="compiling"),
    ],
)
def test_exit_status_survives_a_daemon_thread_in_mid_call(work):
    python(
        f"""
        agent, sizes = new_agent(), iter(range(2, 10**6))
        agent.update(1)
        def forever():
            while True:
                {work}
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.3)
        sys.exit(3)
        """,
        status=3,
    )


def test_a_call_after_shutdown_is_refused():
    late = """if True:
        import atexit
        @atexit.register
        def late():
            try:
                gradient()
            except hotloop.HotloopError as error:
                print(error)
    """
    assert "shut down" in python("gradient(); sys.exit(3)", first=late, status=3).stdout


def test_process_settings_are_left_as_found():
    python(
        """
        import locale, subprocess
        def settings():
            return (
                dict(os.environ),
                sorted(subprocess.check_output(["env", "-0"]).split(b"\\0")),
                [os.get_blocking(stream) for stream in range(3)],
                locale.setlocale(locale.LC_ALL),
                signal.pthread_sigmask(signal.SIG_BLOCK, []),
                np.float32(1e-38) / np.float32(100),  # Zero, were denormals still flushed.
            )
        before = settings()
        new_agent().update(2)
        assert settings() == before
        """,
        LC_ALL="C.UTF-8",
        OPENBLAS_NUM_THREADS=None,
    )


def test_an_idle_process_uses_no_cpu():
    python("""
        new_agent().update(100)
        time.sleep(0.5)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.025
    """)
