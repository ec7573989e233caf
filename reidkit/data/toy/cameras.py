"""How each of the six cameras sees a person: background, light, focus and noise."""

import random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from reidkit.data.toy.figure import Figure
from reidkit.data.toy.people import Material, Person

WIDTH, HEIGHT = 64, 128
OVERSAMPLING = 2


class Camera(NamedTuple):
    wall: tuple[float, float, float]
    floor: tuple[float, float, float]
    light: tuple[float, float, float]
    blur: float
    noise: float
    infrared: bool = False


CAMERAS = {
    1: Camera((0.62, 0.58, 0.5), (0.45, 0.39, 0.32), (1.05, 1.0, 0.9), blur=0.5, noise=3),
    2: Camera((0.4, 0.44, 0.52), (0.34, 0.34, 0.38), (0.8, 0.84, 0.92), blur=0.8, noise=5),
    3: Camera((0.36, 0.36, 0.36), (0.28, 0.28, 0.28), (1.0, 1.0, 1.0), blur=0.6, noise=11, infrared=True),
    4: Camera((0.38, 0.5, 0.38), (0.52, 0.52, 0.5), (1.05, 1.05, 1.02), blur=0.5, noise=3),
    5: Camera((0.54, 0.42, 0.38), (0.35, 0.38, 0.38), (0.95, 0.95, 1.0), blur=0.9, noise=4),
    6: Camera((0.22, 0.22, 0.22), (0.34, 0.34, 0.34), (0.88, 0.88, 0.88), blur=0.7, noise=12, infrared=True),
}


def photograph(person: Person, camera: Camera, rng: random.Random) -> Image.Image:
    def paint(material: Material) -> tuple[int, ...]:
        return _to_bytes((material.infrared,) * 3 if camera.infrared else material.colour)

    canvas = _background(camera, rng)
    Figure(canvas, person, paint, rng).draw()
    canvas = canvas.rotate(rng.uniform(-3, 3), Image.Resampling.BILINEAR, fillcolor=_to_bytes(camera.wall))
    image = canvas.reduce(OVERSAMPLING).filter(ImageFilter.GaussianBlur(camera.blur * rng.uniform(0.7, 1.3)))

    shading = np.linspace(rng.uniform(0.8, 1.15), rng.uniform(0.8, 1.15), WIDTH)[:, None]
    lit = np.asarray(image) * shading * camera.light * rng.uniform(0.82, 1.15)
    # Python's generator is the one whose stream is promised not to change between versions.
    grain = np.frombuffer(rng.randbytes(HEIGHT * WIDTH), np.uint8).reshape(HEIGHT, WIDTH, 1) / 255 - 0.5
    return Image.fromarray((lit + grain * camera.noise * 12**0.5).clip(0, 255).astype(np.uint8))


def _background(camera: Camera, rng: random.Random) -> Image.Image:
    width, height = WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING
    canvas = Image.new("RGB", (width, height), _to_bytes(camera.wall))
    pen = ImageDraw.Draw(canvas)
    horizon = height * rng.uniform(0.55, 0.8)
    for _ in range(rng.randint(2, 6)):
        left, top, shade = width * rng.uniform(-0.3, 0.9), height * rng.uniform(-0.1, 0.5), rng.uniform(0.55, 1.45)
        fixture = left, top, left + width * rng.uniform(0.1, 0.5), top + height * rng.uniform(0.1, 0.6)
        pen.rectangle(fixture, fill=_to_bytes(tuple(shade * value for value in camera.wall)))
    pen.rectangle((0, horizon, width, height), fill=_to_bytes(camera.floor))
    return canvas


def _to_bytes(colour: tuple[float, ...]) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in colour)
