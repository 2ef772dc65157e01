import sys
from pathlib import Path

from ..search_spaces.plugins import looks_like_a_run

if __name__ == "__main__":
    # `python -m` lets files in the working directory stand in for any library.
    if sys.path[0] == str(Path.cwd()) and any(
        map(looks_like_a_run, [Path.cwd(), *Path.cwd().parents])
    ):
        del sys.path[0]
    from .cli import main

    main()
