"""Our time and peak memory at ten times the steps and ten times the batch. Time should be linear, and memory flat.

    python -m benchmarks.scaling --stages sft dpo --batch-size 8

It takes benchmarks/speed.py's flags, and keeps its measurements in the same file.
"""

import sys
from dataclasses import replace
from pathlib import Path

import tyro

from benchmarks.speed import Args, Bench, make_job, our_job, table


def main(args: Args) -> None:
    bench, lines = Bench(args), []
    for name in args.models:
        for stage in args.stages:
            job = our_job(args, make_job(args, name, stage)[0])
            # The same rows over again, so that the work is ten times as much exactly.
            longer = replace(job, batches=job.batches + job.batches[job.untimed :] * 9)
            wider = replace(job, batches=[batch * 10 for batch in job.batches])
            base, *others = (bench.measure("ours", each, f"{args.tag} scaling") for each in (job, longer, wider))
            for size, result in zip(("base", "10 × steps", "10 × batch"), (base, *others)):
                if base and result:
                    cells = [f"{result[key]:.2f} ({result[key] / base[key]:.2f} ×)" for key in ("seconds", "peak_gib")]
                    lines.append([Path(name).name, stage, size, *cells])
    print(f"\nThe base has batch {args.batch_size}, timed steps {args.steps}.\n")
    print(table(["model", "stage", "size", "seconds", "peak GiB"], lines))
    sys.exit(bench.failed)


if __name__ == "__main__":
    main(tyro.cli(Args, default=Args(stages=("sft",), batch_size=8), description=__doc__))
