"""The arithmetic and the checks of the benchmark beside the peers, which need no peer."""

from collections import Counter
from xml.etree import ElementTree

import pytest

from benchmarks.peers import chart, report, timing
from benchmarks.peers.job import Job, mark
from benchmarks.peers.race import WORKER_COUNTS, sweep
from benchmarks.peers.remote import ContenderError
from benchmarks.peers.runner import check
from benchmarks.peers.works import CONNECTOR, LITDATA_RAW, OURS, WORKS

SAMPLES = [b"sample %d" % number for number in range(6)]
JOB = Job("jpegs", "s3://bench/jpegs/", None, "bytes", None, False, None)


def checked(batches):
    epoch = timing.run(JOB, batches, 0, len(SAMPLES), every=True)
    check(epoch, Counter(map(mark, SAMPLES)), len(SAMPLES), whole=True)
    return epoch


def result(*seconds, **more):
    run = {"samples": 6000, "projected": False, "cpu_seconds": 3, "daemon_cpu_seconds": 1.8, "peak_bytes": 1, "gets": 0}
    return {"workers": 2, "runs": [run | {"seconds": each} for each in seconds]} | more


def test_an_epoch_of_the_true_samples_passes():
    assert checked([SAMPLES[3:], SAMPLES[:3]]).samples == 6


@pytest.mark.parametrize(
    ("batch", "complaint"),
    [(SAMPLES[1:], "5 samples of 6"), ([*SAMPLES[1:], SAMPLES[1]], "repeated"), ([*SAMPLES[1:], b"?"], "not in the")],
)
def test_a_contender_that_delivers_other_samples_fails(batch, complaint):
    with pytest.raises(ContenderError, match=complaint):
        checked([batch])


def test_a_view_is_not_taken_for_bytes():
    with pytest.raises(TypeError, match="memoryview"):
        checked([[memoryview(sample) for sample in SAMPLES]])


def test_a_cut_epoch_goes_on_at_its_better_pace():
    assert timing.pace([(0, 0), (1, 10), (2, 40)]) == 30
    assert timing.pace([(0, 0), (1, 30), (2, 40)]) == 20


@pytest.mark.parametrize("best", [0, 3, 16, 128])
def test_the_sweep_finds_the_best_worker_count(best):
    tried = sweep(lambda workers: 1 + abs(WORKER_COUNTS.index(workers) - WORKER_COUNTS.index(best)), {4})
    assert min(tried, key=tried.get) == best


def test_ratios_are_of_medians_against_the_fastest_peer_of_the_same_run():
    work = {OURS: result(1, 2, 9), LITDATA_RAW: result(6, 6, 1), CONNECTOR: result(1, earlier=True)}
    (ratio,), (cpu,) = report.rows({"cold_tokens": work}), report.rows({"cold_files": work})  # which lacks obstore
    assert (ratio.measured, ratio.met) == ("3.00x (3,000 a second against 1,000: LitData raw with 2 workers)", False)
    assert (cpu.measured, cpu.met) == ("300 µs", True)


def test_every_work_has_a_target_and_the_chart_has_every_bar():
    works = {name: {entry.name: result(1) for entry in work.contenders} for name, work in WORKS.items()}
    assert all(list(report.rows({name: work})) for name, work in works.items())
    drawing = ElementTree.fromstring(chart.svg({"works": {"crops": works["crops"]}, "machine": {"cores": 2}}))
    assert len(drawing.findall("{*}rect")) == len(works["crops"])


def test_a_page_gets_the_new_tables_and_keeps_its_words():
    old, new = ({"works": {"cold_tokens": {OURS: result(s), CONNECTOR: result(8)}}, "limits": {}} for s in (4, 2))
    page = "# Title\n\n{}\n\n| another |\n|---|\n"
    assert report.into_page(page.format(report.text(old)), new) == page.format(report.text(new))
