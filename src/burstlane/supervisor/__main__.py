"""Engines start a supervisor as `python -m burstlane.supervisor`."""

import sys
from pathlib import Path

from burstlane.system.garbage import collect_as_usual, collect_seldom
from burstlane.system.json_files import read_json

_USAGE = "usage: python -m burstlane.supervisor attempt FOLDER | member FILE RANK"

if __name__ == "__main__":
    collect_seldom()
    from burstlane.supervisor.attempt.supervisor import supervise_attempt
    from burstlane.supervisor.folders import MemberFolder

    collect_as_usual()
    match sys.argv[1:]:
        case ["attempt", folder]:
            if enclosure := read_json(Path(folder, "spec.json")).get("enclosure"):
                from burstlane.supervisor.attempt.enclosure import enter

                enter(Path(folder), enclosure)
            supervise_attempt(Path(folder))
        case ["enclosed", folder]:
            from burstlane.supervisor.attempt.enclosure import EnclosedSupervisor

            EnclosedSupervisor(MemberFolder(Path(folder))).run()
        case ["relay", descriptor] if descriptor.isdecimal():
            from burstlane.supervisor.attempt.enclosure import relay

            relay(int(descriptor))
        case ["sockets", descriptor] if descriptor.isdecimal():
            from burstlane.supervisor.attempt.enclosure import make_sockets

            make_sockets(int(descriptor))
        case ["member", file, rank] if rank.isdecimal():
            from burstlane.supervisor.member import supervise_member

            payload = sys.stdin.read() if file == "-" else Path(file).read_text()
            sys.exit(supervise_member(payload, int(rank)))
        case _:
            sys.exit(_USAGE)
