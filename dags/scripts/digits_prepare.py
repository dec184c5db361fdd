"""Writes scikit-learn's 1,797 handwritten digits as FOLDER/{train,val,held_out}/<digit>/<number>.png.

With --inverted after FOLDER they are dark on light, which stands for data that has drifted.

They come from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), in the UCI Machine
Learning Repository.
"""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

folder = Path(sys.argv[1])
digits = load_digits()
images = 16 - digits.images if "--inverted" in sys.argv[2:] else digits.images
rest, held_out = train_test_split(range(len(digits.target)), test_size=0.2, stratify=digits.target, random_state=0)
train, val = train_test_split(rest, test_size=0.2, stratify=digits.target[rest], random_state=0)

for split, numbers in {"train": train, "val": val, "held_out": held_out}.items():
    for number in numbers:
        path = folder / split / str(digits.target[number]) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((images[number] / 16 * 255).astype("uint8")).save(path)
    print(f"{len(numbers)} images in {folder / split}")
(folder / "classes.txt").write_text("".join(f"{digit}\n" for digit in digits.target_names))
