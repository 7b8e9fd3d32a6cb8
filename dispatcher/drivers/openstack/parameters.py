"""The OpenStack driver's DriverParameters."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dispatcher.config.fields import AnyCase, Mark, Section


def _listed(value: object) -> object:
    if isinstance(value, str):
        return [value] if value else []
    return value


Secret = Annotated[str, Mark.SECRET]
Names = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=255)], ...], BeforeValidator(_listed)
]


class Parameters(Section):
    cloud: str = Field(
        default="",
        alias="Cloud",
        description="An entry of `clouds.yaml`. With neither this nor `AuthURL`, the SDK reads the "
        "`OS_*` variables.",
    )
    clouds_file: str = Field(
        default="",
        alias="CloudsFile",
        description="Where that file is; `OS_*` is then ignored. Unset, the SDK's search path.",
    )
    auth_url: str = Field(
        default="",
        alias="AuthURL",
        description="Keystone's URL, for an application credential or a password given here. "
        "`OS_*` and `clouds.yaml` are then ignored.",
    )
    credential_id: str = Field(
        default="", alias="ApplicationCredentialID", description="An application credential."
    )
    credential_secret: Secret = Field(
        default="", alias="ApplicationCredentialSecret", repr=False, description="Its secret."
    )
    username: str = Field(
        default="",
        alias="Username",
        description="In place of an application credential; it needs `Password` and a project.",
    )
    password: Secret = Field(default="", alias="Password", repr=False, description="That user's.")
    user_domain_name: str = Field(
        default="Default", alias="UserDomainName", description="That user's domain."
    )
    project_id: str = Field(default="", alias="ProjectID", description="The project, by id.")
    project_name: str = Field(default="", alias="ProjectName", description="The project, by name.")
    project_domain_name: str = Field(
        default="Default", alias="ProjectDomainName", description="That project's domain."
    )
    region: str = Field(
        default="", alias="Region", description="Whose endpoints to use. Unset, the SDK's."
    )
    interface: Annotated[Literal["", "public", "internal", "admin"], AnyCase] = Field(
        default="", alias="Interface", description="Which of them to use. Unset, the SDK's."
    )
    ca_file: str = Field(
        default="", alias="CAFile", description="A private certificate authority, in PEM."
    )

    zones: Names = Field(
        default=(),
        alias="AvailabilityZones",
        description="Tried in order. A zone with no room for a flavor comes last for a minute. "
        "Unset, Nova's choice.",
    )
    networks: Names = Field(
        default=(),
        alias="Networks",
        description="Names or ids. A server joins one: the first with a free address. Unset, the "
        "project's only one.",
    )
    security_groups: Names = Field(
        default=(), alias="SecurityGroups", description="Names or ids. Unset, `default`."
    )
    floating_network: str = Field(
        default="",
        alias="FloatingIPNetwork",
        description="An external network to take each server's address from.",
    )
    volume_type: str = Field(
        default="",
        alias="VolumeType",
        max_length=255,
        description="For `RootDiskSize` and `AddedScratch`. Unset, Cinder's.",
    )
    config_drive: bool = Field(
        default=False,
        alias="ConfigDrive",
        description="Pass the first-boot script on a drive, where there is no metadata service.",
    )
    key_name: str = Field(
        default="",
        alias="KeyName",
        description="A key pair for your own logins. The dispatcher needs none.",
    )
    admin_username: str = Field(
        default="crunch",
        alias="AdminUsername",
        pattern=r"^[a-z_][a-z0-9_-]{0,31}$",
        description="The SSH user; made at first boot if it is missing.",
    )

    @model_validator(mode="after")
    def _one_way_to_sign_in(self) -> Self:
        by_credential = [self.credential_id, self.credential_secret]
        by_password = [self.username, self.password, self.project_id or self.project_name]
        if not self.auth_url:
            if any(by_credential + by_password):
                raise ValueError("credentials and a project given here need AuthURL too")
        elif not self.auth_url.startswith(("http://", "https://")) or "@" in self.auth_url:
            raise ValueError("AuthURL must be a URL such as https://cloud.example:5000/v3")
        elif self.cloud or self.clouds_file:
            raise ValueError("give either AuthURL, or Cloud and CloudsFile")
        elif not (
            (all(by_credential) and not any(by_password))
            or (all(by_password) and not any(by_credential))
        ):
            raise ValueError(
                "AuthURL needs either ApplicationCredentialID and ApplicationCredentialSecret "
                "alone, or Username, Password and ProjectName (or ProjectID)"
            )
        return self

    @property
    def credential_keys(self) -> str:
        """What to change if the cloud does not let us in."""
        if self.credential_id:
            return "ApplicationCredentialID and ApplicationCredentialSecret"
        if self.username:
            return "Username, Password, ProjectName and their domains in DriverParameters"
        if self.cloud:
            return f"the entry of clouds.yaml that DriverParameters.Cloud names ({self.cloud})"
        return "the OS_* variables, or set Cloud or AuthURL in DriverParameters"
