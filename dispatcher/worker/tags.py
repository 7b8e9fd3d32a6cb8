"""The tags that mark an instance as ours. Their names and values are a stored format."""

import hashlib
from dataclasses import dataclass, replace

from dispatcher.drivers.protocol import Tags
from dispatcher.model.instance import InstanceRecord, Intent


def token_of(secret: str) -> str:
    """A create's token is the hash of its secret, so one tag finds and vouches for an instance."""
    return hashlib.sha256(secret.encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class TagScheme:
    prefix: str
    instance_set_id: str

    @property
    def ownership(self) -> Tags:
        return {f"{self.prefix}InstanceSetID": self.instance_set_id}

    def changeable(self, record: InstanceRecord) -> Tags:
        return {
            f"{self.prefix}InstanceType": record.instance_type,
            f"{self.prefix}IdleBehavior": record.intent.value,
        }

    def at_create(self, record: InstanceRecord, secret: str) -> Tags:
        return {**self.ownership, **self.changeable(record), **self._proof(secret)}

    def _proof(self, secret: str) -> Tags:
        return {f"{self.prefix}InstanceSecretHash": token_of(secret)}

    def token(self, tags: Tags) -> str:
        return tags.get(f"{self.prefix}InstanceSecretHash", "")

    def instance_type(self, tags: Tags) -> str:
        return tags.get(f"{self.prefix}InstanceType", "")

    def intent(self, tags: Tags) -> Intent:
        try:
            return Intent(tags.get(f"{self.prefix}IdleBehavior", ""))
        except ValueError:
            return Intent.RUN

    def inherited_record(self, record: InstanceRecord) -> InstanceRecord:
        """What still holds of a record that an earlier process stored."""
        return record

    def inherited_intent(self, record: InstanceRecord, tags: Tags) -> Intent:
        """The intent for an inherited instance, when its tags are first seen."""
        return record.intent


class ArvadosTags(TagScheme):
    """As arvados-dispatch-cloud has them. It needs the secret itself to trust a host.

    It may have led since we stored our records, so its tags outrank what they intend.
    """

    def inherited_record(self, record: InstanceRecord) -> InstanceRecord:
        return replace(record, shutdown_reason=None)

    def inherited_intent(self, record: InstanceRecord, tags: Tags) -> Intent:
        return self.intent(tags)

    def _proof(self, secret: str) -> Tags:
        return {f"{self.prefix}InstanceSecret": secret}

    def token(self, tags: Tags) -> str:
        secret = tags.get(f"{self.prefix}InstanceSecret")
        return token_of(secret) if secret else ""


def arvados_set_id(root_token: str) -> str:
    return hashlib.md5(root_token.encode(), usedforsecurity=False).hexdigest()


def bears(tags: Tags, wanted: Tags) -> bool:
    return all(tags.get(key) == value for key, value in wanted.items())
