"""mq-bridge's side of the file benchmark: in.jsonl to out.jsonl, with a batch size and a concurrency."""

import sys

from mq_bridge import Route

FIELDS = ["id", "status", "amount", "customer", "items", "note", "trace", "created"]


def main(batch_size: int, concurrency: int) -> None:
    kept = ", ".join(f"{field}: {field}" for field in FIELDS)
    route = {
        "batch_size": batch_size,
        "concurrency": concurrency,
        "exit_on_empty": True,
        "input": {
            "file": {"path": "in.jsonl", "format": "raw"},
            "middlewares": [{"filter": 'status != "draft" and amount > 100'}],
        },
        "output": {
            "file": {"path": "out.jsonl", "format": "raw", "fsync": "batch"},
            "middlewares": [{"transform": {"expression": f'{{{kept}, tier: amount > 500 ? "high" : "low"}}'}}],
        },
    }
    Route.from_config(route).run()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
