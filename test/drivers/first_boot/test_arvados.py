from dataclasses import replace

from dispatcher.drivers import first_boot
from dispatcher.model.instance import InstanceRecord
from dispatcher.worker.tags import ArvadosTags, arvados_set_id, token_of
from test.drivers.arvados import SECRET, TAGS
from test.drivers.first_boot.support import PUBLIC_KEY, order


def boot(image, **settings):
    (image.root / "var/run").mkdir()
    ordered = replace(order(settings=settings), tags=TAGS, secret=SECRET)
    return image.run_script(first_boot.script(ordered, user="crunch"))


def test_the_tags_are_those_of_arvados():
    scheme = ArvadosTags("Arvados", arvados_set_id("abc"))
    record = InstanceRecord(token_of(SECRET), "default", "small", 0, 0)
    assert scheme.at_create(record, SECRET) == TAGS
    assert (scheme.token(TAGS), scheme.token({})) == (record.token, "")


def test_the_secret_is_left_as_arvados_reads_it_and_its_umask_goes_no_further(image):
    (image.root / "etc/passwd").write_text("crunch:*:1:1::/home/crunch:/bin/sh\n")
    assert boot(image, instance_init_command="umask").stdout == image.sh("-c", "umask").stdout
    secret = image.root / "var/run/arvados-instance-secret"
    assert (secret.read_text(), secret.stat().st_mode & 0o777) == (SECRET, 0o600)
    assert PUBLIC_KEY in (image.root / "home/crunch/.ssh/authorized_keys").read_text().splitlines()
    assert not image.calls("systemctl") and not image.calls("apt-get")


def test_a_missing_user_is_named_and_the_init_command_still_runs(image):
    finished = boot(image, instance_init_command="echo ran")
    assert "the image has no user crunch" in finished.stderr and finished.stdout == "ran\n"


def test_the_key_may_be_left_to_the_image(image):
    assert boot(image, deploy_public_key=False).stderr == ""
    assert not (image.root / "home").exists()
