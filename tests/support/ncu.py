"""One made-up profile, in each of the layouts that Nsight Compute exports."""

import csv
import io

PEAK = "avg.pct_of_peak_sustained_elapsed"
# Name, blocks, microseconds, sm and dram in percent.
LAUNCHES = (
    ("void gemv<half, 4>(half *, int)", 1024, 1500.25, 20.5, 80.25),
    ("norm", 1, 4.5, 0.1, 0.2),
    ("gemm", 2048, 495.25, 90.0, 10.0),
)


def as_csv(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"quoting": csv.QUOTE_ALL, "lineterminator": "\n"} | dialect).writerows(
        rows
    )
    return stream.getvalue()


def raw_rows(launches=LAUNCHES, number="{:,.2f}".format):
    metrics = ["gpu__time_duration.sum", f"sm__throughput.{PEAK}", f"gpu__dram_throughput.{PEAK}"]
    return [
        ["ID", "Kernel Name", "Grid Size", *metrics],
        ["", "", "", "us", "%", "%"],
        *(
            [str(index), name, f"({blocks}, 1, 1)", *map(number, figures)]
            for index, (name, blocks, *figures) in enumerate(launches)
        ),
    ]


def _metrics(microseconds, sm, dram):
    return [
        ("Memory Throughput", "Gbyte/s", 950),
        ("Duration", "usecond", microseconds),
        ("Compute (SM) Throughput", "%", sm),
        ("DRAM Throughput", "%", dram),
    ]


def details_rows(launches=LAUNCHES, number="{:,.2f}".format):
    return [
        [
            "ID",
            "Kernel Name",
            "Grid Size",
            "Section Name",
            "Metric Name",
            "Metric Unit",
            "Metric Value",
        ],
        *(
            [str(index), name, f"({blocks}, 1, 1)", "Speed Of Light", metric, unit, number(value)]
            for index, (name, blocks, *figures) in enumerate(launches)
            for metric, unit, value in _metrics(*figures)
        ),
    ]


def as_text(launches=LAUNCHES, number="{:,.2f}".format):
    rule = "    ----------------------- ----------- ------------"
    lines = ["[42] python@127.0.0.1"]
    for name, blocks, *figures in launches:
        lines += [
            f"  {name} ({blocks}, 1, 1)x(128, 1, 1), Context 1, Stream 7, Device 0, CC 9.0",
            "    Section: GPU Speed Of Light Throughput",
            rule,
            *(
                f"    {m:23} {unit:>11} {number(value):>12}"
                for m, unit, value in _metrics(*figures)
            ),
            rule,
        ]
    return "\n".join(lines) + "\n"
