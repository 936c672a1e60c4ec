"""Runs the mq-bridge route in a JSON file. If it ends, cost.txt has its seconds, without Python's own start."""

import json
import sys
import time
from pathlib import Path

from mq_bridge import Route


def main(config: Path) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    Route.from_config(json.loads(config.read_text())).run()
    Path("cost.txt").write_text(f"{time.perf_counter() - wall} {time.process_time() - cpu}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
