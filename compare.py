"""Train every method from one start model with the same settings, print a table and draw the curves.

    python compare.py                                             # all eight on the toy
    python compare.py --methods gold,majority,ii --seeds 0,1,2 --steps 300
    python compare.py --methods ii,format,random,mine.py          # the controls, and your own script
    python compare.py --model NAME --data pairs.jsonl --ranks 4   # one run at a time, each on four GPUs
    python compare.py --plot runs                                 # existing runs, with no training

Other flags go to the training scripts. Every method gets --kl-weight 0.001, unless you give another.
Ctrl-C saves the runs under way. The same command resumes, also after a kill. Once the comparison has
finished, it starts a new one, unless you give its --out.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

from plumbing.errors import InputError
from plumbing.flags import REWARDS, TEACHER_FLAGS, Config, Number, Parser
from plumbing.progress import Progress
from plumbing.reporting import comparison
from plumbing.storage import files, identity, migrations, provenance
from plumbing.training import output_directory

METHODS = {
    **{reward: ["grpo", "--reward", reward] for reward in REWARDS},
    **{name: [f"corewarding_{name}"] for name in ("i", "ii", "iii")},
    "frozen": ["corewarding_ii", "--alpha-start", "1", "--alpha-end", "1"],
}
LESSONS_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(provenance.ROOT)]))
}
CONTROLS = ("format", "random")  # only when they are asked for


def resolve_method(method: str) -> list[str]:
    """A method is a name in METHODS, or the path of the user's script."""
    if method not in METHODS:
        return [method]
    script, *flags = METHODS[method]
    return [str(provenance.ROOT / f"{script}.py"), *flags]


def has_teacher(method: str) -> bool:
    """A script has one if it takes the teacher's flags."""
    command = [sys.executable, *resolve_method(method), "--help"]
    return (
        b"--teacher-votes" in subprocess.run(command, env=os.environ | LESSONS_ENVIRONMENT, capture_output=True).stdout
    )


def archive_if_edited(out: Path) -> None:
    """A toy run of since-edited code is archived and retrained. A real one costs too much, so the table marks it."""
    if (record := migrations.read_record(out / "config.json")) and (
        edited := output_directory.find_edited_code(record)
    ):
        earlier = out.parent / "earlier"
        earlier.mkdir(exist_ok=True)
        moved = out.rename(earlier / f"{out.name}-{(out / 'config.json').stat().st_mtime_ns}")
        print(f"{out} was trained before an edit to {identity.format_file_list(edited)}; it is now {moved}")


def launch_training(method: str, flags: list[str], out: Path, ranks: int, toy: bool) -> None:
    """Run the method's own script. A toy run takes one core, and shows its output only if it fails."""
    script, *method_flags = resolve_method(method)
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *torchrun, script, *flags, *method_flags, "--out", str(out)]
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if toy else {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1800"})
    environment |= LESSONS_ENVIRONMENT | {"COREWARDING_KEEP_FINISHED": "1"}
    result = subprocess.run(command, env=environment, capture_output=toy, encoding="utf-8", errors="replace")
    if result.returncode:
        raise InputError(f"{out.name} stopped: {(result.stderr or 'see above').strip().splitlines()[-1]}")


def is_finished(out: Path) -> bool:
    runs = [config.parent for config in out.glob("*/config.json")]
    return (out / "compare.md").exists() and all(map(output_directory.is_finished, runs))


def choose_directory(flags: list[str]) -> Path:
    """Named after the settings that affect results, however they are spelled. A finished one is never reused."""
    settings = vars(Parser("", [field.name for field in fields(Config) if field.metadata]).parse_known_args(flags)[0])
    settings = {name: value for name, value in settings.items() if name in Config().get_result_settings()}
    settings |= {
        name: os.path.relpath(path) for name, path in settings.items() if isinstance(path, str) and os.path.exists(path)
    }
    out = identity.find_new_directory(Path(f"runs/compare-{files.compute_digest(settings)}"), is_finished)
    unfinished = {
        path.parents[1]
        for path in out.parent.glob("compare-*/*/config.json")
        if not output_directory.is_finished(path.parent)
    }
    for other in [] if out.exists() else sorted(unfinished):
        print(
            f"{other} is unfinished. If it is this comparison, --out {other} resumes it. Starting a new one in {out}."
        )
    return out


def main() -> None:
    parser = Parser(__doc__, ["model", *TEACHER_FLAGS], out="by default runs/compare-HASH")
    default_methods = ",".join(name for name in METHODS if name not in CONTROLS)
    parser.add_argument(
        "--methods", default=default_methods, help=f"some of {','.join(METHODS)}, or your scripts' paths"
    )
    parser.add_argument("--seeds", "--seed", default=[0], type=lambda text: [*map(Number(int, 0), text.split(","))])
    parser.add_argument("--ranks", default=1, type=Number(int, 1), help="processes, or GPUs, for each run")
    parser.add_argument(
        "--plot", nargs="+", type=Path, metavar="RUN", help="report on these directories; train nothing"
    )
    args, flags = parser.parse_known_args()
    given, methods = vars(args), args.methods.split(",")
    if unknown := [
        name for name in methods if name not in METHODS and not (name.endswith(".py") and os.path.isfile(name))
    ]:
        parser.error(f"there is no method {unknown[0]!r}; choose from {','.join(METHODS)}, or give a script's path")
    if len({Path(name).stem for name in methods}) < len(set(methods)):
        parser.error("two methods have the same name, and would share a directory; rename the script")
    if args.plot:
        return comparison.write_report(args.plot, Path(given.get("out", "runs")))

    toy = "model" not in given
    flags = ["--kl-weight", "0.001", *flags] + ([] if toy else ["--model", args.model])  # one beta for all
    teacher = [f"--{name.replace('_', '-')}={given[name]}" for name in TEACHER_FLAGS if name in given]
    out = Path(given.get("out") or choose_directory(flags + teacher))
    lock = files.acquire_lock(out / "lock", out)
    runs = {out / f"{Path(method).stem}-{seed}": (method, seed) for method in methods for seed in args.seeds}
    method_flags = {method: teacher if teacher and has_teacher(method) else [] for method in methods}

    def train_run(run: Path) -> None:
        method, seed = runs[run]
        if toy:
            archive_if_edited(run)
        launch_training(method, [*flags, *method_flags[method], f"--seed={seed}"], run, args.ranks, toy)

    order = sorted(runs, key=lambda run: runs[run][0] not in ("i", "iii"))  # data without pairs should fail at once
    try:
        with lock, ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // args.ranks)) as pool:
            if toy:
                with Progress(str(out), len(runs), unit="run") as progress:
                    for _ in pool.map(train_run, order):
                        progress.advance(force_print=True)
            else:  # each shows its own progress. In the main thread, Ctrl-C would kill a run before it saved
                for count, run in enumerate(order, 1):
                    print(f"Run {count} of {len(runs)}: {run}", flush=True)
                    pool.submit(train_run, run).result()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    comparison.write_report(list(runs), out)


if __name__ == "__main__":
    main()
