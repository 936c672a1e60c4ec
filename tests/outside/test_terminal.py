import os
import pty
import re
import subprocess
import termios

from conftest import BINARY


def on_a_terminal(project, *arguments, until=None):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([BINARY, *arguments], cwd=project.folder, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        try:
            while not (until and until(screen)):
                screen += os.read(ours, 4096)
            process.kill()
        except OSError:
            pass  # It has ended.
    return screen.decode()


def test_a_finite_run_has_a_bar_and_ends_with_its_counts(project):
    project.write("in.jsonl", "".join(f'{{"n":{number}}}\n' for number in range(3000)))
    project.write(
        "pipelines/p.yaml",
        """sources: { in: { file: { path: in.jsonl } } }
stages: [filter: body.n % 3 > 0, delay: { for: 500ms }]
sinks: { out: { file: { path: out.jsonl } } }""",
    )
    screen = on_a_terminal(project, "run", "--admin", "off")
    assert "100% 3,000 read" in screen
    assert re.search(r"finished in \S+: 3,000 read, 2,000 delivered, 1,000 discarded, 0 dead\r\n$", screen)
    assert "%" not in project.command("run", "--admin", "off").stderr


def test_a_watched_status_is_drawn_over_itself(project):
    project.write("pipelines/p.yaml", "sources: { in: { schedule: { every: 1h } } }\nsinks: { out: { discard: {} } }")
    project.start()
    screen = on_a_terminal(project, "status", "--watch", "--admin", project.admin, until=lambda s: s.count(b"Up ") > 1)
    assert screen.count("\x1b[HNAME") == 2
