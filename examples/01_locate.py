"""Locate an object in a capture and save a picture: 01_locate.py [CAPTURE [SENTENCE]]"""

import sys
from pathlib import Path

import egoground

DEMO_ROOM = Path(egoground.__file__).with_name("demo_room")
capture = sys.argv[1] if len(sys.argv) > 1 else DEMO_ROOM
sentence = sys.argv[2] if len(sys.argv) > 2 else "the chair nearest the door"

grounder = egoground.load()
scene = grounder.encode(egoground.open_scan(capture))  # once per capture, then cached
answer = grounder.locate(scene, sentence)

print(answer.status)
if answer.status == "found":
    print("center (m):", answer.boxes.center[0].round(2))  # in the capture's world frame
    print("size (m):", answer.boxes.size[0].round(2))
Path("answer.png").write_bytes(egoground.render_answer_png(scene, answer))
