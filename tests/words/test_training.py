"""Training word vectors: what is learnt, threads, interruptions and the command."""

import math
import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

import hotloop
from hotloop._cli import main
from hotloop._words import _trainer
from support.corpora import as_text, assert_same, assert_topics_are_learnt, topic_lines, train
from support.processes import finish, python, run, started
from support.pythoncall import imported_first_variables

once = pytest.mark.host_independent
LINES = topic_lines()


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text(as_text(LINES), "utf-8")
    return path


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("hotloop._words._epochs.piece_size", lambda _: 100)


@pytest.mark.parametrize(("threads", "dim"), [(1, 12), (3, 12), (None, 100), (2, 7)])
def test_related_words_end_up_close(corpus, small_pieces, threads, dim):
    vectors = train(corpus, threads=threads, dim=dim, epochs=5)
    assert_topics_are_learnt(vectors)
    assert vectors.vectors.shape == (24, dim)
    assert vectors.losses[-1] < vectors.losses[0] < 6 * math.log(2)
    assert "hotloop-embed" not in [thread.name for thread in threading.enumerate()]


@once
def test_real_text_is_learnt_as_well_as_by_gensim(tmp_path):
    from gensim.models import Word2Vec
    from gensim.test.utils import datapath

    path, store = datapath("lee_background.cor"), tmp_path / "run"
    with open(path, encoding="utf-8") as file:
        lines = [line.split() for line in file]
    theirs = Word2Vec(lines, sg=1, vector_size=12, window=5, workers=1, epochs=5)
    ours = train(path, epochs=5, sample=1e-3, min_count=5, checkpoint=store)
    counts = {word: theirs.wv.get_vecattr(word, "count") for word in theirs.wv.index_to_key}
    assert dict(zip(ours.words, ours.counts, strict=True)) == counts

    # Both are scored by how much likelier they find words that touch than words at random.
    ids = np.array([ours.index(word) for line in lines for word in line if word in ours])
    noise = np.random.default_rng(0).permutation(ids[1:])

    def margin(center, context):
        return np.mean(np.sum(center[ids[:-1]] * (context[ids[1:]] - context[noise]), axis=1))

    order = [theirs.wv.get_index(word) for word in ours.words]
    expected = margin(theirs.wv.vectors[order], theirs.syn1neg[order])
    assert margin(ours.vectors, load_file(store)["context"]) == pytest.approx(expected, rel=0.15)


@once
def test_dot_products_reach_the_shifted_mutual_information(tmp_path):
    # Levy and Goldberg 2014: the optimum is log(P(context | word) / (k · noise(context))).
    rng = np.random.default_rng(0)
    joint = np.array([[16, 4, 1], [4, 2, 2], [1, 2, 1]]) / 33
    pairs = np.column_stack(np.divmod(rng.choice(9, 20_000, p=joint.ravel()), 3))
    vectors = train(pairs, epochs=3, checkpoint=tmp_path / "run")
    noise = joint.sum(0) ** 0.75 / (joint.sum(0) ** 0.75).sum()
    expected = np.log(joint / joint.sum(1, keepdims=True) / (5 * noise))
    found = vectors.vectors @ load_file(tmp_path / "run")["context"].T
    np.testing.assert_allclose(found, expected, atol=0.1)


@once
@pytest.mark.parametrize("vocab", [1, 2, 20])
@pytest.mark.parametrize("options", [{}, {"lr": 0.3, "negative": 15}], ids=["usual", "hot"])
def test_tiny_vocabularies_settle_at_the_loss_of_guessing(vocab, options):
    k = options.get("negative", 5)
    ids = np.random.default_rng(0).integers(vocab, size=3000)
    loss = train(ids, epochs=3, **options).losses[-1]
    assert loss == pytest.approx(math.log(1 + k) + k * math.log(1 + 1 / k), rel=0.03)


@once
def test_subsampling_keeps_words_as_often_as_word2vec():
    settings = hotloop._words._settings.Settings(*[1] * 15)._replace(sample=0.01)
    sampler = _trainer.sampler_for(np.array([9000, 900, 100, 0]), settings)
    expected = [(math.sqrt(90) + 1) / 90, (3 + 1) / 9, 1, 1]
    np.testing.assert_allclose(sampler.referents["keep"] / 2**32, expected, rtol=1e-6)


@once
def test_the_rate_falls_evenly_over_all_epochs(tmp_path, small_pieces):
    # At a tiny rate, a context moves by lr · (1 - k) / 2 times its center. Each pair occurs once.
    ids = np.arange(2000).reshape(-1, 2)
    options = {"lr": 1e-3, "min_lr": 2e-4, "negative": 1, "dim": 100, "window": 1}
    for epochs, start, end in [(1, 1e-3, 2e-4), (2, 1.6e-3, 8e-4)]:
        store = tmp_path / str(epochs)
        centers = train(ids, epochs=epochs, checkpoint=store, **options).vectors[::2]
        moved = 2 * np.sum(load_file(store)["context"][1::2] * centers, 1) / np.sum(centers**2, 1)
        slope, first = np.polyfit(np.linspace(0, 1, 1000), moved, 1)
        assert (first, first + slope) == pytest.approx((start, end), abs=3e-5)


@once
def test_a_seed_repeats_and_another_differs():
    first = train(LINES, sample=0.01, epochs=2)
    assert_same(train(LINES, sample=0.01, epochs=2), first)
    assert not np.allclose(train(LINES, sample=0.01, epochs=2, seed=1).vectors, first.vectors)


@once
def test_divergence_is_reported_and_saves_nothing(tmp_path, monkeypatch):
    def huge(*arguments):
        model = hotloop._words._model.new_model(*arguments)
        model.center[:] = model.context[:] = 1e15
        return model

    monkeypatch.setattr("hotloop._words._embed.new_model", huge)
    with pytest.raises(hotloop.DivergenceError, match="--lr"):
        train(LINES, tmp_path / "vectors.txt", threads=2)
    assert not list(tmp_path.iterdir())


@once
def test_a_run_that_finds_no_pairs_says_so_and_writes_nothing(tmp_path):
    with pytest.raises(hotloop.InputError, match="nothing was learnt"):
        train([["common", "rare"], ["common"]], tmp_path / "vectors.txt", min_count=2)
    assert not list(tmp_path.iterdir())


@once
@pytest.mark.parametrize("kind", ["lines", "one line", "ids"])
def test_memory_does_not_follow_the_corpus(tmp_path, kind):
    def peak(copies):
        path = tmp_path / ("corpus.npy" if kind == "ids" else "corpus.txt")
        if kind == "ids":
            np.save(path, np.arange(600_000 * copies, dtype=np.uint8))
        else:
            text = as_text(LINES) * 80 * copies
            path.write_text(text if kind == "lines" else text.replace("\n", " "), "utf-8")
        tracemalloc.start()
        try:
            train(path, sample=1e-5)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10) < peak(1) + 2**20


class Interrupted:
    """The usual lines, with a Ctrl-C in the middle of one reading of them."""

    def __init__(self, reading):
        self.left = reading

    def __iter__(self):
        self.left -= 1
        for index, line in enumerate(LINES):
            if self.left == 0 and index == 200:
                raise KeyboardInterrupt
            yield line


@pytest.fixture
def stopped(tmp_path, small_pieces, monkeypatch):
    """The output of a run that was stopped in the second of its three epochs."""
    monkeypatch.setattr("hotloop._words._tokens._BATCH", 64)
    with pytest.raises(KeyboardInterrupt):
        train(Interrupted(4), tmp_path / "vectors.txt", epochs=3, sample=0.01)
    return tmp_path / "vectors.txt"


def test_an_interrupted_run_resumes_bit_for_bit(stopped):
    assert [path.name for path in stopped.parent.iterdir()] == ["vectors.txt.checkpoint"]
    resumed = train(LINES, stopped, epochs=3, sample=0.01, resume=True)
    assert len(resumed.losses) == 2
    assert_same(resumed, train(LINES, epochs=3, sample=0.01))
    assert list(stopped.parent.iterdir()) == [stopped]


@once
def test_a_checkpoint_is_kept_from_a_run_that_does_not_fit_it(stopped):
    store = stopped.with_name("vectors.txt.checkpoint")
    before = store.read_bytes()
    for corpus, options, message in [
        (LINES, {}, "already exists.*--resume"),
        (LINES, {"resume": True, "window": 3}, "window is 3, but the run in .* has 5"),
        (LINES[1:], {"resume": True}, "not the one"),
    ]:
        with pytest.raises(hotloop.InputError, match=message):
            train(corpus, stopped, sample=0.01, **options)
    assert store.read_bytes() == before


@once
def test_checkpoints_are_saved_along_the_way_and_at_the_end(tmp_path, small_pieces, monkeypatch):
    store, seen = tmp_path / "run", []
    write = hotloop._checkpoint.write

    def noting(path, kind, options, arrays):
        seen.append(options["position"])
        if len(seen) == 3:
            write(tmp_path / "third", kind, options, arrays)
        write(path, kind, options, arrays)

    monkeypatch.setattr(hotloop._checkpoint, "write", noting)
    whole = train(LINES[:100], checkpoint=store, save_every=0)
    assert 0 < seen[2] < seen[-1] == whole.counts.sum()
    assert_same(hotloop.WordVectors.load(store), whole)
    assert_same(train(LINES[:100], checkpoint=tmp_path / "third", resume=True), whole)
    assert len(train(LINES[:100], checkpoint=store, resume=True, epochs=3).losses) == 2


@once
@pytest.mark.parametrize("step", [-10, 10])
def test_a_corpus_that_changes_is_refused(step):
    class Changing:
        size = 150

        def __iter__(self):
            self.size += step
            return iter(LINES[: self.size])

    with pytest.raises(hotloop.InputError, match="more" if step > 0 else "fewer"):
        train(Changing())


@once
def test_the_command_trains_and_finds_similar_words(corpus, capsys):
    output = corpus.with_name("vectors.txt")
    flags = ["--dim=12", "--window=5", "--negative=5", "--min-count=1", "--epochs=5", "--sample=0"]
    assert main(["embed", str(corpus), "-o", str(output), "--threads=1", *flags]) == 0
    printed = capsys.readouterr()
    assert "24 vectors of 12" in printed.out
    assert " words/s, loss " in printed.err
    expected = train(corpus, epochs=5)
    assert_same(hotloop.WordVectors.load(output), expected)

    assert main(["similar", str(output), "cat", "rice", "--minus", "dog", "-n", "3"]) == 0
    nearest = expected.most_similar(["cat", "rice"], "dog", 3)
    assert capsys.readouterr().out == "".join(f"{x:.4f}\t{word}\n" for word, x in nearest)
    assert main(["similar", str(output), "Cat"]) == 1
    assert "Try 'cat'" in capsys.readouterr().err


@once
def test_similar_works_in_an_ascii_locale(tmp_path):
    hotloop.WordVectors(["café", "東京"], [[1, 0], [1, 1]]).save(tmp_path / "v.bin")
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}
    found = run(sys.executable, "-m", "hotloop", "similar", tmp_path / "v.bin", "café", **locale)
    assert found.stdout == "0.7071\t東京\n"


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, *(pytest.param(x, marks=once) for x in (signal.SIGTERM, signal.SIGHUP))],
)
def test_a_signal_leaves_a_checkpoint_that_the_command_resumes(corpus, number, request):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous))
    output = corpus.with_name("vectors.bin")
    command = ["embed", str(corpus), "-o", str(output)]
    endless = ["--dim=12", "--sample=0", "--epochs=100000", "--threads=2", "--save-every=0.05"]
    store = corpus.with_name("vectors.bin.checkpoint")
    with started(sys.executable, "-m", "hotloop", *command, *endless, "-q") as process:
        while not store.exists() and process.poll() is None:
            threading.Event().wait(0.01)
        process.send_signal(number)
        assert "--resume" in finish(process, status=130).stdout
    assert not output.exists()

    model = hotloop._words._model.load_model(store)
    epochs = model.position // model.vocabulary.counts.sum() + 5
    assert main([*command, "--resume", f"--epochs={epochs}", "-q"]) == 0
    assert hotloop.WordVectors.load(output).vectors.shape == (24, 12)
    assert not store.exists()


@once
@pytest.mark.slow  # shares the compilation that host/test_choice.py pays for
def test_a_juliacall_that_the_user_started_trains_on_their_thread(corpus):
    output = corpus.with_name("vectors.txt")
    python(
        f"hotloop.embed({str(corpus)!r}, {str(output)!r}, dim=12, sample=0, threads=4)",
        first="import juliacall",
        HOTLOOP_HOST=None,
        **imported_first_variables(),
    )
    assert_same(hotloop.WordVectors.load(output), train(corpus, epochs=5, min_count=5))
