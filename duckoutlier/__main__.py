"""The entry point for `python -m duckoutlier`."""

from duckoutlier.frontends.cli import main

if __name__ == "__main__":
    main(prog_name="duckoutlier")
