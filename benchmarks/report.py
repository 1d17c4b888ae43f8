"""Turns `tiletune bench --json` of tuned GEMMs into a Markdown table and a plot of the gain over torch.

pip install matplotlib
python benchmarks/report.py BENCH.json PLOT.png
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def gain(result: dict[str, Any]) -> float:
    return min(peer["latency_us"] for peer in result["baselines"].values()) / result["winner"]["latency_us"]


def print_table(results: list[dict[str, Any]]) -> None:
    peers = list(dict.fromkeys(name for result in results for name in result["baselines"]))
    print(f"| shape | groups | M×N×K | tiletune µs | {' | '.join(f'{peer} µs' for peer in peers)} | gain |")
    print("| --- " * (5 + len(peers)) + "|")
    for result in results:
        shape, timings = result["shape"], (result["winner"], *map(result["baselines"].get, peers))
        latencies = " | ".join(f"{timing['latency_us']:.1f}" if timing else "" for timing in timings)
        sides = "×".join(str(shape[side]) for side in "mnk")
        print(
            f"| {result['name']} | {shape.get('groups', 1)} | {sides} | {latencies} | {gain(result):.2f}× |"
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(map(gain, results)):.3f}×")


def print_untuned(results: list[dict[str, Any]]) -> None:
    """A call has the shipped winners only if the benchmark ran without TILETUNE_SHIPPED=0."""
    ratios = {r["name"]: r["untuned"]["latency_us"] / r["winner"]["latency_us"] for r in results}
    worst, mean = max(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
    print(f"With an empty database a call takes {mean:.3f}× as long, and {ratios[worst]:.2f}× on {worst}")


def plot(results: list[dict[str, Any]], file: Path) -> None:
    gains = [gain(result) for result in results]
    figure = Figure(figsize=(8, 1 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if each >= 1 else "tab:red" for each in gains]
    bars = axes.barh([result["name"] for result in results], [g - 1 for g in gains], left=1, color=colours)
    axes.bar_label(bars, [f"{each:.2f}×" for each in gains], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(min(*gains, 1) - 0.2, max(gains) + 0.2), ylim=(len(gains) - 0.4, -0.6))
    axes.set(title=results[0]["device"], xlabel="torch's best latency over tiletune's")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bench", type=Path)
    parser.add_argument("plot", type=Path)
    given = parser.parse_args()
    results = json.loads(given.bench.read_bytes())["results"]
    print_table(results)
    print_untuned(results)
    plot(results, given.plot)


if __name__ == "__main__":
    main()
