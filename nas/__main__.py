import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` lets files in the working directory stand in for any library, and a run's folder
    # is untrusted. So this is decided before anything is imported.
    folders = Path.cwd(), *Path.cwd().parents
    in_a_run = any(
        (folder / "checkpoint" / "run.json").exists()
        or ((folder / "result.json").exists() and (folder / "config.yaml").exists())
        for folder in folders
    )
    if in_a_run and sys.path[0] == str(Path.cwd()):
        del sys.path[0]
    from .cli import main

    main()
