"""Arvados's default file has the parameters of both of its drivers in one map."""

from collections.abc import Mapping
from typing import Any

from dispatcher.config.arvados import value_at
from dispatcher.config.validation import Problem

EC2_KEYS = (
    "AccessKeyID",
    "SecretAccessKey",
    "Region",
    "SecurityGroupIDs",
    "SubnetID",
    "EBSVolumeType",
    "EBSPrice",
    "IAMInstanceProfile",
    "SpotPriceUpdateInterval",
    "InstanceTypeQuotaGroups",
)
_AZURE_KEYS = (
    "SubscriptionID",
    "ClientID",
    "ClientSecret",
    "TenantID",
    "CloudEnvironment",
    "Location",
    "ResourceGroup",
    "NetworkResourceGroup",
    "Network",
    "Subnet",
    "ImageResourceGroup",
    "SharedImageGalleryName",
    "SharedImageGalleryImageVersion",
    "StorageAccount",
    "BlobContainer",
    "DeleteDanglingResourcesAfter",
)
_CLOUD = ("Containers", "CloudVMs")
_FOREIGN = {"ec2": _AZURE_KEYS, "azure": EC2_KEYS}


def keys_of_other_drivers(cluster: Any) -> list[Problem]:
    driver = str(value_at(cluster, *_CLOUD, "Driver")).lower()
    parameters = value_at(cluster, *_CLOUD, "DriverParameters")
    return [
        Problem((*_CLOUD, "DriverParameters", key), "is another driver's")
        for key in _FOREIGN.get(driver, ())
        if isinstance(parameters, Mapping) and key in parameters
    ]
