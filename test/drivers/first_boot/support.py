from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.drivers import first_boot
from dispatcher.drivers.protocol import Order
from dispatcher.model.instance_type import InstanceType

SECRET = "5ec4e7" * 6
PUBLIC_KEY = "ssh-ed25519 AAAA it's $ours"


def order(*, kind=None, settings=None, public_key=PUBLIC_KEY, **fields):
    instance_type = InstanceType("small", "small", 2, 2**32, **kind or {})
    cloud = CloudSettings().model_copy(update=settings or {})
    return Order(instance_type, {}, "ab12", SECRET, public_key, cloud, **fields)


def boot(image, user="crunch", **fields):
    return image.run_script(first_boot.script(order(**fields), user=user))
