"""One person in one pose."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from reidkit.data.toy.people import Material, Person

Point = tuple[float, float]
Paint = Callable[[Material], tuple[int, ...]]

SHOULDER, HIP, ARM, LEG = 0.19, 0.5, 0.35, 0.49

PRINTS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "stripes": lambda x, y: y % 0.07 < 0.035,
    "hoops": lambda x, y: y % 0.15 < 0.07,
    "bars": lambda x, y: (x + 0.018) % 0.072 < 0.036,
    "checks": lambda x, y: (x % 0.12 < 0.06) ^ (y % 0.12 < 0.06),
    "diagonal": lambda x, y: (abs(x) + y) % 0.12 < 0.055,
    "band": lambda x, y: abs(y - 0.33) < 0.04,
    "dots": lambda x, y: np.hypot(x % 0.08 - 0.04, y % 0.08 - 0.04) < 0.024,
    "panel": lambda x, y: abs(x) < 0.035,
    "yoke": lambda x, y: y < 0.29,
}
"""Where each pattern darkens the cloth, in the body's own coordinates."""


class Figure:
    """Draws in body coordinates: x from the spine, y from 0 at the crown to 1 at the soles."""

    def __init__(self, canvas: Image.Image, person: Person, paint: Paint, rng: random.Random) -> None:
        self.canvas, self.person, self.paint = canvas, person, paint
        self.pen = ImageDraw.Draw(canvas)
        self.scale = canvas.height * person.height * rng.uniform(0.95, 1.04)
        # A person seen at an angle is narrower, and may face either way.
        self.x_scale = self.scale * rng.uniform(0.86, 1.0) * rng.choice((-1, 1))
        self.left = canvas.width * rng.uniform(0.42, 0.58)
        self.top = canvas.height * rng.uniform(0.96, 1.0) - self.scale
        self.leg_angles = {side: side * rng.uniform(-0.03, 0.22) for side in (-1, 1)}
        self.arm_angles = {side: side * rng.uniform(0.0, 0.35) for side in (-1, 1)}

    def draw(self) -> None:
        person = self.person
        if person.carried == "backpack":
            self.box((-person.shoulders - 0.06, 0.13), (person.shoulders + 0.06, 0.42), person.luggage)
        if person.head == "long":
            self.box((-0.085, 0.05), (0.085, 0.24), person.hair)
        for side in (-1, 1):
            self.polygon(self.leg(side, 0, 1), person.skin)
            self.polygon(self.arm(side, 0, 1), person.skin)
        self.clothes()
        self.head()
        self.luggage()

    def clothes(self) -> None:
        person = self.person
        if person.skirt:
            lower = [_trapezium(0.42, person.hips, HIP + LEG * person.leg_cover, person.hips + 0.07)]
        else:
            lower = [self.leg(side, 0, person.leg_cover) for side in (-1, 1)]
            lower.append(_trapezium(0.42, person.hips, HIP + 0.05, person.hips))
        self.garment(lower, person.bottom, person.leg_pattern)
        for side in (-1, 1):
            self.polygon(self.leg(side, 1 - person.boot_cover, 1.02), person.shoes)
        upper = [_trapezium(SHOULDER - 0.02, person.shoulders, person.hem, person.hips + 0.012)]
        upper += [self.arm(side, -0.03, person.sleeve_cover) for side in (-1, 1) if person.sleeve_cover]
        self.garment(upper, person.top, person.pattern)

    def head(self) -> None:
        person = self.person
        self.oval((-0.06, 0.02), (0.06, 0.14), person.hair)
        self.oval((-0.05, 0.055), (0.05, 0.175), person.skin)
        if person.head == "bun":
            self.oval((-0.04, -0.035), (0.04, 0.04), person.hair)
        elif person.head == "cap":
            self.oval((-0.065, 0.0), (0.065, 0.08), person.luggage)
            self.box((0.0, 0.05), (0.12, 0.075), person.luggage)
        elif person.head == "hat":
            self.box((-0.055, -0.015), (0.055, 0.05), person.hair)
            self.box((-0.13, 0.045), (0.13, 0.075), person.hair)

    def luggage(self) -> None:
        person = self.person
        x, y = self.arm(1, 0, 1)[2]
        if person.carried == "satchel":
            self.polygon(_limb((-person.shoulders, SHOULDER), 0.68, 0.016, 0, 0.36), person.hair)
            self.box((person.hips - 0.04, 0.43), (person.hips + 0.09, 0.56), person.luggage)
        elif person.carried == "handbag":
            self.oval((x - 0.09, y), (x + 0.05, y + 0.15), person.luggage)
        elif person.carried == "suitcase":
            self.box((x - 0.015, y), (x + 0.005, 0.7), person.hair)
            self.box((x - 0.08, 0.68), (x + 0.06, 0.98), person.luggage)
        elif person.carried == "umbrella":
            self.polygon([(x, y), (x + 0.03, y + 0.12), (x, 0.98), (x - 0.03, y + 0.12)], person.luggage)

    def leg(self, side: int, start: float, end: float) -> list[Point]:
        hip = side * self.person.hips * 0.52, HIP
        return _limb(hip, self.leg_angles[side], self.person.hips * 0.44, LEG * start, LEG * end)

    def arm(self, side: int, start: float, end: float) -> list[Point]:
        shoulder = side * (self.person.shoulders + 0.4 * self.person.limbs), SHOULDER
        return _limb(shoulder, self.arm_angles[side], 0.8 * self.person.limbs, ARM * start, ARM * end)

    def garment(self, pieces: Sequence[Sequence[Point]], material: Material, pattern: str) -> None:
        mask = Image.new("1", self.canvas.size)
        for piece in pieces:
            ImageDraw.Draw(mask).polygon(self.place(piece), fill=1)
        colour = self.paint(material)
        self.canvas.paste(colour, mask=mask)
        if pattern != "plain":
            x = (np.arange(self.canvas.width)[None, :] - self.left) / self.x_scale
            y = (np.arange(self.canvas.height)[:, None] - self.top) / self.scale
            printed = Image.fromarray(np.asarray(mask) & PRINTS[pattern](x, y))
            self.canvas.paste(tuple(round(0.35 * value) for value in colour), mask=printed)

    def polygon(self, points: Sequence[Point], material: Material) -> None:
        self.pen.polygon(self.place(points), fill=self.paint(material))

    def box(self, corner: Point, opposite: Point, material: Material) -> None:
        self.pen.rectangle(self.bounds(corner, opposite), fill=self.paint(material))

    def oval(self, corner: Point, opposite: Point, material: Material) -> None:
        self.pen.ellipse(self.bounds(corner, opposite), fill=self.paint(material))

    def bounds(self, corner: Point, opposite: Point) -> tuple[float, float, float, float]:
        (x0, y0), (x1, y1) = self.place([corner, opposite])
        return min(x0, x1), y0, max(x0, x1), y1

    def place(self, points: Sequence[Point]) -> list[Point]:
        return [(self.left + x * self.x_scale, self.top + y * self.scale) for x, y in points]


def _trapezium(top: float, top_half_width: float, bottom: float, bottom_half_width: float) -> list[Point]:
    return [(-top_half_width, top), (top_half_width, top), (bottom_half_width, bottom), (-bottom_half_width, bottom)]


def _limb(joint: Point, angle: float, half_width: float, start: float, end: float) -> list[Point]:
    """The part from `start` to `end` of a bar that hangs from `joint`."""
    (x0, y0), (x1, y1) = ((joint[0] + d * math.sin(angle), joint[1] + d * math.cos(angle)) for d in (start, end))
    return [(x0 - half_width, y0), (x0 + half_width, y0), (x1 + half_width, y1), (x1 - half_width, y1)]
