"""What makes one drawn person differ from another."""

import colorsys
import random
from dataclasses import dataclass

PATTERNS = ("plain", "stripes", "hoops", "bars", "checks", "diagonal", "band", "dots", "panel", "yoke")
LEG_PATTERNS = ("plain", "plain", "plain", "stripes", "checks", "dots")
HEADS = ("short", "long", "bun", "cap", "hat")
CARRIED = ("nothing", "backpack", "satchel", "handbag", "suitcase", "umbrella")


@dataclass(frozen=True)
class Material:
    colour: tuple[float, float, float]
    infrared: float
    """Its brightness in infrared, which is drawn independently of its colour."""


@dataclass(frozen=True)
class Person:
    """Lengths are fractions of the image's height, except the covers, which are fractions of a limb."""

    height: float
    shoulders: float
    hips: float
    limbs: float
    head: str
    sleeve_cover: float
    hem: float
    leg_cover: float
    skirt: bool
    boot_cover: float
    pattern: str
    leg_pattern: str
    carried: str
    skin: Material
    hair: Material
    top: Material
    bottom: Material
    shoes: Material
    luggage: Material


def draw_person(rng: random.Random) -> Person:
    def cloth(darkest: float, brightest: float) -> Material:
        colour = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.45, 1.0), rng.uniform(0.55, 1.0))
        return Material(colour, rng.uniform(darkest, brightest))

    build, tan, hair = rng.uniform(0.75, 1.3), rng.uniform(0.7, 1.0), rng.uniform(0.05, 0.35)
    skirt = rng.random() < 0.3
    return Person(
        height=rng.uniform(0.82, 0.96),
        shoulders=0.105 * build * rng.uniform(0.92, 1.08),
        hips=0.09 * build * rng.uniform(0.88, 1.12),
        limbs=0.03 * build,
        head=rng.choice(HEADS),
        sleeve_cover=rng.choice((0.0, 0.45, 0.92)),
        hem=rng.choice((0.44, 0.53, 0.64)),
        leg_cover=rng.choice((0.45, 0.8) if skirt else (0.4, 0.65, 1.0, 1.0)),
        skirt=skirt,
        boot_cover=rng.choice((0.06, 0.06, 0.26)),
        pattern=rng.choice(PATTERNS),
        leg_pattern=rng.choice(LEG_PATTERNS),
        carried=rng.choice(CARRIED),
        skin=Material((0.98 * tan, 0.8 * tan, 0.68 * tan), 0.92),
        hair=Material((hair, 0.7 * hair, 0.5 * hair), 0.15),
        top=cloth(0.55, 0.85),
        bottom=cloth(0.4, 0.7),
        shoes=Material((0.12, 0.1, 0.1), 0.12),
        luggage=cloth(0.6, 0.9),
    )
