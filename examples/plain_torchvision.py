"""Scores an exported classifier on a folder of class folders, without gsbp-ray.

python examples/plain_torchvision.py MODEL.safetensors FOLDER
"""

import json
import sys

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torchvision import datasets, models
from torchvision.transforms import v2

path, folder = sys.argv[1:]
with safe_open(path, "pt") as file:
    about = file.metadata()
classes, mean, std, options, small_stem = (
    json.loads(about[key]) for key in ("classes", "mean", "std", "options", "small_stem")
)

model = models.get_model(about["model"], num_classes=len(classes), **options)
if small_stem and about["model"] == "mobilenet_v2":
    model.features[0][0].stride = model.features[2].conv[1][0].stride = (1, 1)
elif small_stem:
    model.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = torch.nn.Identity()
model.load_state_dict(load_file(path))
model.eval()

prepare = v2.Compose(
    [
        v2.Resize(
            int(about["resize"]), v2.InterpolationMode(about.get("interpolation", "bilinear"))
        ),
        v2.CenterCrop(int(about["image_size"])),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(mean, std),
    ]
)
images, right = datasets.ImageFolder(folder, prepare), 0
with torch.no_grad():
    for inputs, labels in torch.utils.data.DataLoader(images, batch_size=64):
        for answer, label in zip(model(inputs).argmax(1), labels, strict=True):
            right += classes[answer] == images.classes[label]
print(right / len(images))
