"""The `reknit` command's entry point, in both distributions."""

import sys


def main() -> None:
    """Run the command or, where only the guard is installed, say what to install."""
    try:
        import reknit.cli
    except ImportError as error:
        if error.name != "reknit.cli":
            raise
        sys.exit(str(error))
    reknit.cli.main()


if __name__ == "__main__":
    main()
