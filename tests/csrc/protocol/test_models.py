"""Checks the flag protocols with spin, and that the check fails once a safeguard is taken away."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.programs import ROOT

HERE = Path(__file__).parent
# Enough for a header slot of normal mode, and two slots of low-latency mode, to be used again.
OPERATIONS = {"normal": 5, "low_latency": 6, "crossing": 2, "groups": 2, "joins": 1}
MODES = ["normal", "low_latency"]
DEADLOCK = "invalid end state"


class Mutant(NamedTuple):
    model: str
    old: str
    new: str
    reason: str  # a pattern for what spin must find
    num_faults: int = 0
    occurrence: int = 0


def _without_wait(model, flags, reason, occurrence=0):
    call = f"wait_for_all({flags}, {'s' if model == 'normal' else 'call'})"
    return Mutant(model, call, "ok = true", reason, occurrence=occurrence)


_NO_ABORT_FLAG = "abort_flag = (from < abort_flag -> from : abort_flag)", "skip", DEADLOCK, 1
_NO_LAST_FLAG = "flag(flags, previous, me) = n", "skip", DEADLOCK
MUTANTS = {
    "no_wait_for_headers": _without_wait("normal", "header_flags", "header_not_ready"),
    "no_wait_to_pull": _without_wait("normal", "data_flags", "rows_not_ready"),
    "no_wait_to_sum": _without_wait("normal", "data_flags", "rows_not_ready", occurrence=1),
    "no_wait_for_second_headers": _without_wait("normal", "second_flags", "header_not_ready"),
    "one_header_slot": Mutant("normal", "HEADER_SLOTS 4", "HEADER_SLOTS 1", "header_overwritten"),
    "second_header_in_own_slot": Mutant("normal", "SLOT 2", "SLOT 0", "header_overwritten"),
    "second_header_in_next_slot": Mutant("normal", "SLOT 2", "SLOT 1", "header_overwritten"),
    "no_second_flag": Mutant("normal", "signal_all(second_flags, s)", "skip", DEADLOCK),
    "leaves_between_launches_unnoticed": Mutant(
        "normal", "give_up(s)", "give_up(s + 1)", DEADLOCK, 1
    ),
    "one_count_buffer": Mutant("normal", "BUFFERS 2", "BUFFERS 1", "counts_overwritten"),
    "push_before_headers": Mutant(
        "normal",
        "pick_kind();",
        "pick_kind(); require(kind != combine || is_free(next), rows_overwritten);",
        "rows_overwritten",
    ),
    "opens_after_giving_up": Mutant(
        "normal", "OPERATIONS && !gave_up", "OPERATIONS", "(header|counts)_overwritten", 1
    ),
    "no_abort_flag": Mutant("normal", *_NO_ABORT_FLAG),
    "flag_to_one_peer": Mutant("normal", *_NO_LAST_FLAG),
    "no_wait_in_hook": _without_wait("low_latency", "data_flags", "rows_not_ready"),
    "start_completes_nothing": Mutant(
        "low_latency", "!is_pending(sequence + 1 - IN_FLIGHT)", "true", "rows_overwritten"
    ),
    "three_in_flight": Mutant("low_latency", "IN_FLIGHT 2", "IN_FLIGHT 3", "rows_overwritten"),
    "three_slots": Mutant("low_latency", "SLOTS 4", "SLOTS 3", "rows_overwritten"),
    "sends_after_giving_up": Mutant(
        "low_latency", "OPERATIONS && !gave_up", "OPERATIONS", "rows_overwritten", 1
    ),
    "no_abort_flag_in_low_latency": Mutant("low_latency", *_NO_ABORT_FLAG),
    "no_stall_is_posted": Mutant("crossing", "is_stalled(c) && is_news(c)", "false", DEADLOCK),
    "their_order_is_ignored": Mutant("crossing", "&& lacks_mine(c)", "", "false_alarm"),
    "own_order_is_ignored": Mutant("crossing", "&& lacks_theirs(c)", "", "false_alarm"),
    "group_flag_before_its_rows": Mutant(
        "groups",
        "write_group(g); signal_group(g)",
        "signal_group(g); write_group(g)",
        "rows_not_ready",
    ),
    "last_group_stands_for_all": Mutant("groups", "all_have_sent(0) && ", "", "rows_not_ready"),
    "group_flag_of_an_earlier_operation": Mutant(
        "groups", "me, writer) >= s ||", "me, writer) > 0 ||", "rows_not_ready"
    ),
    "waits_for_a_group_flag": Mutant(
        "groups", "wait_for_all(data", "group_flag(0, me, next) >= s; wait_for_all(data", DEADLOCK
    ),
    "gemm_starts_before_the_peers_have_sent": Mutant(
        "joins", "draw(DISPATCH)", "allow_next_kernel(DISPATCH); draw(DISPATCH)", DEADLOCK
    ),
    "no_landed_flags_at_close": Mutant(
        "joins", "mine.landed = up_to(GROUPS - 1)", "skip", DEADLOCK
    ),
    "first_block_to_end_sets_landed_flags": Mutant(
        "joins", ":: has_ended(DISPATCH) ->", ":: true ->", "rows_not_ready"
    ),
    "tile_waits_for_its_own_group_alone": Mutant(
        "joins", "mine.landed, up_to(task)", "mine.landed, 1 << task", "rows_not_ready"
    ),
    "all_blocks_outlive_the_dispatch": Mutant("joins", "block != 0 ||", "", DEADLOCK),
    "no_block_outlives_the_dispatch": Mutant("joins", "block != 0", "true", "dispatch_still_runs"),
    "first_cluster_yields": Mutant("joins", ":: !stays", ":: true", DEADLOCK),
    "no_wait_for_finished_rows": Mutant("joins", "&& is_finished(task)", "", "results_not_ready"),
    "sums_while_the_gemm_runs": Mutant("joins", "&& has_ended(DOWN)", "", "memory_in_use"),
}


def _source(model):
    text = (HERE / f"{model}.pml").read_text()
    return text.replace('#include "sync.pml"', (HERE / "sync.pml").read_text())


@pytest.fixture
def search(tmp_path):
    """Searches every state of a model's source, and returns spin's report."""
    for tool in ("spin", "gcc"):
        if shutil.which(tool) is None:
            in_ci = os.environ.get("CI", "").lower() in ("true", "1")
            (pytest.fail if in_ci else pytest.skip)(f"{tool} is not on PATH; install it")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def search(model, source, num_faults):
        (tmp_path / "model.pml").write_text(source)
        run(
            "spin", f"-DOPERATIONS={OPERATIONS[model]}", f"-DFAULTS={num_faults}", "-a", "model.pml"
        )
        run("gcc", "-w", "-DSAFETY", "-DNOFAIR", "-DMEMLIM=1024", "-o", "pan", "pan.c")
        return run("./pan", "-w21")

    return search


def _assert_complete_and_clean(report):
    assert "errors: 0" in report, report
    assert "Full statespace search" in report
    assert re.search(r"assertion violations\s+\+", report)
    assert re.search(r"invalid end states\s+\+", report)
    assert not re.search("not completed|too small|out of memory|MEMLIM", report), report


# A rank that may still give up is never stuck, so each number of faults has its own deadlocks.
@pytest.mark.parametrize("num_faults", [0, 1, 2])
@pytest.mark.parametrize("model", MODES)
def test_reads_see_their_own_operation_and_no_rank_is_stuck(search, model, num_faults):
    report = search(model, _source(model), num_faults)
    _assert_complete_and_clean(report)
    if num_faults:
        assert re.search(r"unreached in proctype rank\s+\(0 of", report), report


@pytest.mark.parametrize("num_faults", [0, 1])
@pytest.mark.parametrize("model", ["groups", "joins"])
def test_rows_that_are_read_early_have_been_written_and_nothing_is_stuck(search, model, num_faults):
    report = search(model, _source(model), num_faults)
    _assert_complete_and_clean(report)
    if num_faults:
        assert set(re.findall(r"\((\d+) of \d+ states\)", report)) == {"0"}, report  # unreached


def test_calls_that_cross_are_found_and_no_others(search):
    report = search("crossing", _source("crossing"), 0)
    _assert_complete_and_clean(report)
    assert re.search(r"unreached in proctype rank\s+\(0 of", report), report


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_fails(search, mutant):
    source = _source(mutant.model)
    found = list(re.finditer(re.escape(mutant.old), source))[mutant.occurrence]
    source = source[: found.start()] + mutant.new + source[found.end() :]
    report = search(mutant.model, source, mutant.num_faults)
    assert re.search(rf"^pan:1: .*{mutant.reason}", report, re.MULTILINE), report


@pytest.mark.parametrize("model", MODES)
def test_every_wait_has_a_mutant(model):
    removed = [m for m in MUTANTS.values() if m.model == model and "wait_for_all" in m.old]
    assert len(removed) == (HERE / f"{model}.pml").read_text().count("wait_for_all(")


def test_the_models_have_the_kernels_slots():
    layout = (ROOT / "ep_layers/csrc/common/layout.cuh").read_text()
    slots = int(re.search(r"kNumSlots = (\d+);", layout)[1])
    buffers = re.search(r"Counts counts\[(\d+)\];", layout)[1]
    assert f"HEADER_SLOTS {slots}\n#define COUNT_BUFFERS {buffers}\n" in _source("normal")
    assert f"SLOTS {slots}\n#define IN_FLIGHT {slots // 2}\n" in _source("low_latency")
    assert min(OPERATIONS[mode] for mode in MODES) > slots
    operation = (ROOT / "ep_layers/csrc/normal/operation.cuh").read_text()
    second = re.search(r"kSecondSlot = (\d+);", operation)[1]
    assert f"SECOND_SLOT {second}\n" in _source("normal")
