"""Choose among the boxes of your own 3D detector. No frames are needed."""

import egoground

objects = [
    {"id": "table", "label": "table", "center": [0, 0, 0.4], "size": [1.6, 0.9, 0.8]},
    {"id": "door", "label": "door", "center": [3, 0, 1], "size": [0.05, 0.9, 2]},
    {"id": "chair-1", "label": "chair", "center": [-1, 0, 0.45], "size": [0.5, 0.5, 0.9]},
    {"id": "chair-2", "label": "chair", "center": [1, 0, 0.45], "size": [0.5, 0.5, 0.9]},
]

grounder = egoground.load()
scene = grounder.encode(egoground.scan_from_objects(objects))
for sentence in ("the chair nearest the door", "all the chairs", "the bathtub"):
    answer = grounder.locate(scene, sentence)
    matched_ids = sorted(map(str, (answer.ids or ())[: answer.matches]))
    print(f"{sentence}: {answer.status} {matched_ids}")
