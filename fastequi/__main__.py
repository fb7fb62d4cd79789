"""`python -m fastequi`: a demonstration, `info` and `warmup`."""

import argparse

from .commands import demo, info, warmup


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m fastequi", description="With no command, run a short demonstration."
    )
    parser.set_defaults(run=lambda _: demo.run())
    commands = parser.add_subparsers(title="commands")
    command = commands.add_parser("info", help="print versions, CPU, threads, GPU and cache folder")
    command.set_defaults(run=lambda _: info.run())
    command = commands.add_parser("warmup", help="compile the CPU's common kernels ahead")
    command.add_argument(
        "--dtype",
        nargs="+",
        choices=warmup.DTYPES,
        default=warmup.DTYPES[:3],
        metavar="TYPE",
        help=f"the types of input, of {', '.join(warmup.DTYPES)} (default: the first three)",
    )
    command.add_argument(
        "--only",
        nargs="+",
        choices=warmup.PARTS,
        default=list(warmup.PARTS),
        metavar="PART",
        help=f"what to compile, of {', '.join(warmup.PARTS)} (default: all)",
    )
    command.set_defaults(run=lambda arguments: warmup.run(arguments.dtype, arguments.only))
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
