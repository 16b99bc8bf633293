"""Write the table of settings at the end of each algorithm's page, from the settings' own declarations."""

import json
from pathlib import Path

import optomotor

HEADING = "## Settings\n"


def pages() -> dict[Path, str]:
    written = {}
    for name, entry in optomotor.list()["algorithms"].items():
        path = Path(__file__).with_name("algorithms") / f"{name}.md"
        lines = ["", "Change one with `--set KEY=VALUE`. `auto` follows from the task.", ""]
        lines += ["| Setting | Default | Meaning |", "|---|---|---|"]
        for each in entry["settings"]:
            default = "auto" if each["default"] is None else json.dumps(each["default"]).strip('"')
            options = f" It is {each['takes']}." if each["takes"].startswith("one of") else ""
            lines.append(f"| `{each['name']}` | `{default}` | {each['help']}{options} |")
        written[path] = path.read_text("utf-8").partition(HEADING)[0] + HEADING + "\n".join(lines) + "\n"
    return written


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
