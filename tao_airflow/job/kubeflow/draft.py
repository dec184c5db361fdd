"""The job that is being made from a manifest, with what could not be carried over."""

from dataclasses import dataclass, field

from tao_airflow.job.documents.nested import Json


@dataclass
class Draft:
    fields: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # What works differently here.
    faults: list[str] = field(default_factory=list)  # What cannot be honoured.
    env_vars: dict[str, str] = field(default_factory=dict)
    # Variables that repeat one of ours. The kubelet fills them in, so they follow an override of `num_nodes`.
    aliases: dict[str, str] = field(default_factory=dict)
    # All that the operator would set. They prevail over the manifest's own, and its command may refer to them.
    operator_variables: set[str] = field(default_factory=set)
    without_image: str = ""  # The fault, if neither defaults nor overrides name an image.
    may_lack_command: bool = False

    def set(self, **fields: object) -> None:
        self.fields |= {key: value for key, value in fields.items() if value not in (None, "", [], {})}
