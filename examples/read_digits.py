"""Compile `digits.onnx` and classify ten handwritten digits from the held-out set."""

from pathlib import Path

import numpy as np

import graphkiln

EXAMPLES_DIRECTORY = Path(__file__).parent
ASCII_RAMP = np.array(list(" .:+#"))

model = graphkiln.load(EXAMPLES_DIRECTORY / "digits.onnx")
images = np.load(EXAMPLES_DIRECTORY / "digits.in.npz")["images"]  # (10, 1, 8, 8), from 0 to 1
probabilities = model.run({"images": images})["probabilities"]

for row in np.hstack(images[:, 0]):
    print("".join(ASCII_RAMP[np.rint(row * 4).astype(int)]))
print("".join(f"{f'{p.argmax()} {p.max():.0%}':^8}" for p in probabilities))
