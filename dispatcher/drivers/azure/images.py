"""The forms that an ImageID takes."""

import re

from dispatcher.drivers.azure.parameters import Parameters

_PART = r"[\w.()-]+"
_VERSIONED = rf"/images/{_PART}(/versions/{_PART})?"
_IDS = {
    "id": rf"/subscriptions/{_PART}/resourceGroups/{_PART}/providers/Microsoft\.Compute"
    rf"(/images/{_PART}|/galleries/{_PART}{_VERSIONED})",
    "communityGalleryImageId": rf"/CommunityGalleries/{_PART}{_VERSIONED}",
    "sharedGalleryImageId": rf"/SharedGalleries/{_PART}{_VERSIONED}",
}
_EXAMPLE = "Canonical:ubuntu-24_04-lts:server:latest"


def reference(image: str, parameters: Parameters) -> dict[str, str]:
    """Azure's `imageReference`. Raises ValueError."""
    if not image:
        raise ValueError(f"is required, such as {_EXAMPLE}")
    if re.match(r"https?://", image, re.I):
        raise ValueError(
            "names an unmanaged VHD, which Azure has retired and `serve` refuses; make a managed "
            "image of it with `az image create --source URL`, and give that image's name"
        )
    if re.fullmatch(":".join([_PART] * 4), image):
        return dict(zip(("publisher", "offer", "sku", "version"), image.split(":"), strict=True))
    for key, pattern in _IDS.items():
        if re.fullmatch(pattern, image, re.I):
            return {key: image}
    if not re.fullmatch(_PART, image):
        raise ValueError(
            f"must be a URN with four parts, such as {_EXAMPLE}, or an image's name or resource id"
        )
    path = f"images/{image}"
    if parameters.gallery:
        path = f"galleries/{parameters.gallery}/{path}"
        if parameters.gallery_version.lower() != "latest":
            path += f"/versions/{parameters.gallery_version}"
    return {"id": parameters.resource_id(parameters.image_group, f"Microsoft.Compute/{path}")}
