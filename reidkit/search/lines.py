"""Requests and answers as lines of text, for a program that keeps one search running."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pydantic

from reidkit.errors import UsageError
from reidkit.search.index import Index
from reidkit.search.items import is_manifest

Names = str | int | list[str | int] | None


class Request(pydantic.BaseModel, extra="forbid", strict=True):
    id: Any = None
    images: str | list[str]
    modality: str | None = None
    top: int = 10
    threshold: float | None = None
    rerank: bool = False
    each_image: bool = False
    within: str | None = pydantic.Field(None, alias="in")
    camera: Names = None
    name: Names = None
    after: float | str | None = None
    before: float | str | None = None


def answer_line(index: Index, line: bytes, defaults: Mapping[str, Any]) -> str:
    """Answer a path or a JSON object, whose images are one person. A mistake is answered too, and stops nothing."""
    reply: dict[str, Any] = {}
    try:
        text = line.decode("utf-8-sig").strip()
        fields = json.loads(text) if text.startswith("{") else {"images": text}
        reply = {"id": fields["id"]} if "id" in fields else {}
        given = Request.model_validate(fields).model_dump(exclude_unset=True, exclude={"id"})
        images = [named] if isinstance(named := given.pop("images"), str) else named
        if not (images and all(images)) or any(map(is_manifest, images)):
            raise UsageError("The line names no image.")
        conditions = {key: given.pop(key) for key in ("camera", "name", "after", "before") if key in given}
        options = {**defaults, **given, "where": replace(defaults["where"], **conditions)}
        reply |= index.search(images, as_track=True, **options)[0]
    except pydantic.ValidationError as error:
        reply["error"] = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
    except (UsageError, OSError, ValueError, RecursionError) as error:
        reply["error"] = str(error)
    return json.dumps(reply)
