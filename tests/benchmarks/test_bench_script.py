"""The parts of scripts/bench that need no server: verdicts, bounds, turns and the page."""

import json
from xml.etree import ElementTree

import pytest
from benchmark import chart, page
from benchmark.race import Sample, race, survivors
from benchmark.results import OURS, Result, Target
from benchmark.work import Load, Shape, arithmetic_bound, bandwidth_bound
from checkout import FIXTURES

EITHER = Target(ratio=1.5, share=0.75)
TITLES = ["Decode", "Prefill"]
LLAMA_1B = FIXTURES / "configs/llama-3.2-1b/config.json"


def result(ours, rivals=None, target=EITHER, title="Decode", bits=16, **rest):
    return Result(title, "small", bits, target, figures={OURS: ours, **(rivals or {})}, **rest)


@pytest.mark.parametrize(
    "ours, rival, bound, miss",
    [(150, 100, 1000, ""), (149, 100, 1000, "speed"), (75, 100, 100, ""), (74, 100, 100, "speed")],
)
def test_either_the_ratio_or_the_share_meets_a_target(ours, rival, bound, miss):
    assert result([ours], {"peer": [rival], "slow peer": [1]}, bounds=[bound]).miss == miss


def test_figures_are_compared_within_a_turn():
    # The ratio of the medians would be 1.
    assert result([20, 40, 200], {"peer": [10, 40, 100]}).ratio == 2


def test_fewer_milliseconds_are_better():
    launch = result([200], {"slow": [900], "fast": [100]}, Target(1), in_milliseconds=True)
    assert (launch.best_rival, launch.ratio, launch.miss) == ("fast", 0.5, "speed")


@pytest.mark.parametrize("p99_ms, miss", [(50, ""), (51, "p99")])
def test_the_tail_is_held_to_the_fastest_rivals(p99_ms, miss):
    tails = {OURS: [p99_ms], "fast": [50], "slow": [5]}
    steady = Target(1.5, steady=True)
    assert result([300], {"fast": [100], "slow": [10]}, steady, p99_ms=tails).miss == miss


def test_a_fault_misses_at_any_speed():
    assert result([900], {"peer": [1]}, fault="the answers differ").miss == "the answers differ"


def test_turns_alternate_with_the_yardstick_beside_us():
    order = []

    def taking_turn(name, value):
        return lambda: order.append(name) or value

    measured = Result("Decode", "small", 16, EITHER)
    entrants = {name: taking_turn(name, Sample(speed)) for name, speed in [(OURS, 8), ("peer", 1)]}
    race(measured, entrants, taking_turn("limits", ({}, 10)), rounds=2, turns_per_round=1)
    assert order == ["limits", OURS, "peer", "peer", OURS, "limits"]
    assert (measured.ratio, measured.share) == (8, 0.8)


@pytest.mark.parametrize(
    "rounds_run, staying",
    [(1, "best close behind cheap"), (2, "best close cheap"), (4, "best cheap")],
)
def test_costly_rivals_are_dropped_as_evidence_grows(rounds_run, staying):
    speeds = {"best": [100], "close": [95], "behind": [80], "far": [50], "cheap": [10]}
    costly = set(speeds) - {"cheap"}
    assert survivors(result([200], speeds), list(speeds), costly, rounds_run) == staying.split()


def test_bounds_of_llama_1b():
    shape = Shape.of(json.loads(LLAMA_1B.read_text()))
    # Its published size, less 33 norms, is all matrices: two operations for each in a lone token.
    matrices = 1_235_814_400 - 33 * 2048
    lone = arithmetic_bound(shape, Load(1, 1), 16, {"fp32": 2 * matrices})
    assert lone == pytest.approx(1, rel=1e-4)
    # A token's KV is 32 KiB, and the average step here sees 1,024 tokens.
    assert bandwidth_bound(shape, Load(1000, 48), 96 << 20, 1 << 30) == 8


@pytest.mark.parametrize("bits, fast", [(16, {"bf16"}), (8, {"int8"}), (4, {"int4", "int8"})])
def test_a_width_is_bounded_by_its_own_products(bits, fast):
    shape = Shape.of(json.loads(LLAMA_1B.read_text()))
    peaks = dict.fromkeys(["fp32", "bf16", "int8", "int4"], 1e9)
    faster = peaks | dict.fromkeys(fast, 2e9)
    bounds = [arithmetic_bound(shape, Load(1, 1), bits, limits) for limits in (peaks, faster)]
    assert bounds[1] / bounds[0] == pytest.approx(2, rel=1e-3)


def published(text, machine, *results):
    measured = page.Table(machine, page.notes_of(results), list(map(page.line_of, results)))
    return page.rewritten(text, page.merged(page.read(text), measured, TITLES))


def test_the_region_is_written_and_the_rest_of_the_page_kept():
    text = published(
        f"before\n\n{page.BLANK}\nafter\n",
        "a CPU",
        result([20.0] * 2, {"peer": [16.0] * 2, "dropped": [4.0]}, bits=4, bounds=[40.0] * 2),
        result([3000], {"peer": [1000]}, limits=[{"read": 33e9}], versions={"peer": "1.2"}),
    )
    assert text.startswith(f"before\n\n{page.BEGIN}\n")
    assert text.endswith(
        "- Machine: a CPU\n- Read bandwidth: 33.0 GB/s\n- peer: 1.2\n\n"
        f"| {' | '.join(page.COLUMNS)} |\n{'| --- ' * 9}|\n"
        "| Decode | 1.5× or 75% | small | 16 | 3,000 | peer 1,000 | 3.00 |  | met |\n"
        "|  |  | small | 4 | 20.0 | peer 16.0; dropped 4.0 (1 of 2) | 1.25 | 50% of 40.0 "
        "| **missed** (speed) |\n"
        f"\n{page.END}\n\nafter\n"
    )


def test_a_later_run_replaces_only_its_own_lines():
    first = [result([1], title=title, bits=bits) for title in TITLES for bits in (16, 8)]
    text = published(page.BLANK, "a CPU", *first)
    assert published(text, "a CPU", first[0]) == text

    text = published(text, "a CPU", result([2], title="Decode", bits=8))
    text = published(text, "another", result([3], title="Prefill", bits=16))
    assert [
        (table.machine, line.title, line.bits, line.ours)
        for table in page.read(text)
        for line in table.lines
    ] == [
        ("another", "Prefill", "16", "3.0"),
        ("a CPU", "Decode", "16", "1.0"),
        ("a CPU", "Decode", "8", "2.0"),
        ("a CPU", "Prefill", "8", "1.0"),
    ]


@pytest.mark.parametrize("text", ["", page.BEGIN, page.END + page.BEGIN])
def test_a_page_with_no_region_is_refused(text):
    with pytest.raises(ValueError, match="it needs the line"):
        page.read(text)


def test_bars_are_as_long_as_their_ratios():
    results = [
        result([100], {"peer": [100]}, title="a < b"),
        result([200], {"peer": [100]}, title="a < b", bits=8),
        result([100], target=Target(share=0.8), bits=4, bounds=[100]),
    ]
    picture = ElementTree.fromstring(chart.draw(list(map(page.line_of, results))))
    bars = [shape for shape in picture if shape.get("fill") in chart.BAR_COLOURS.values()]
    assert [int(bar.get("width")) for bar in bars] == [chart.AXIS_WIDTH // 2, chart.AXIS_WIDTH]
    words = [shape.text for shape in picture]
    assert (words.count("a < b"), words.count("missed"), words.count("met")) == (1, 1, 2)
