"""What a run was asked to do, as `config.toml` holds it."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from optomotor import settings
from optomotor.errors import BadInput, suggest
from optomotor.jsontypes import Json
from optomotor.settings import setting
from optomotor.training import migrations

FORMAT = 1
"""The version of the run folder's format."""
LARGEST_CONFIG = 1_000_000


@dataclasses.dataclass(frozen=True)
class Config:
    task: str | None = setting(None, "What to learn.")
    kind: str | None = setting(None, "The kind of task. A new run finds it from the task.")
    algo: str | None = setting(None, "The algorithm.")
    seed: int = setting(0, "Decides everything that is random.", 0, 2**63 - 1)
    steps: int | None = setting(None, "The budget in steps of the world, or in updates for images.", 1, 10**15)
    epochs: float | None = setting(None, "The budget in passes over the training images.", 1e-6, 10**9)
    minutes: float | None = setting(None, "The budget in minutes.", 0.001, 10**7)
    target: float | None = setting(None, "The score at which to stop.")
    encoder: str | None = setting(None, "The run whose encoder this one starts from.")
    init: str | None = setting(None, "The run whose model this one trains further.")
    tensorboard: bool | None = setting(None, "Write the metrics for TensorBoard too.")
    settings: Json = dataclasses.field(default_factory=dict)
    env: Json = dataclasses.field(default_factory=dict)

    @property
    def lender(self) -> str | None:
        """The run, or the user's module, that this one takes its first weights from."""
        return self.encoder or self.init

    def override(self, changes: Mapping[str, object] | None = None, **given: object) -> "Config":
        """With the arguments that are not None, and the `--set` names in `changes`."""
        given = {name: value for name, value in given.items() if value is not None}
        if given.keys() >= {"steps", "epochs"}:
            raise BadInput("Give the budget in steps or in epochs, not both.")
        if given.keys() & {"steps", "epochs", "minutes"}:
            given = {"steps": None, "epochs": None, "minutes": None, **given}
        own, env = dict(self.settings), dict(self.env)
        for name, value in (changes or {}).items():
            if name == "env" and isinstance(value, Mapping):
                env.update(value)
            elif name.lower().startswith("env."):
                env[name[4:]] = value
            else:
                own[normalise_name(name)] = value
        for name, value in env.items():
            try:
                tomli_w.dumps({name: value})
            except TypeError:
                raise BadInput(
                    f"env.{name} is a {type(value).__name__}, which config.toml cannot hold. "
                    "Give train a function that makes the environment with it."
                ) from None
        checked = settings.build(Config, {**settings.values_of(self), **given})
        return dataclasses.replace(checked, settings=own, env=env)

    def as_toml(self) -> str:
        return tomli_w.dumps({"format": FORMAT, **settings.values_of(self), "settings": self.settings, "env": self.env})

    @staticmethod
    def read(path: Path, of_run: bool = False) -> "Config":
        """A user's config may leave anything out. A run's own has every part, unless it was cut short."""
        try:
            if path.stat().st_size > LARGEST_CONFIG:
                raise ValueError(f"it is over {LARGEST_CONFIG:,} bytes")
            data = {normalise_name(key): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
        except (OSError, ValueError, RecursionError) as error:
            raise BadInput(f"{path} cannot be read as TOML in UTF-8: {error}.") from None
        is_from_a_run = "format" in data
        require_format(path, data.pop("format", FORMAT))
        if of_run and (missing := {"task", "algo", "settings", "env"} - data.keys()):
            raise BadInput(f"{path} is damaged (it lacks {', '.join(sorted(missing))}). Restore it from a copy.")
        own, env = data.pop("settings", {}), data.pop("env", {})
        if not isinstance(own, dict) or not isinstance(env, dict):
            raise BadInput(f"In {path}, 'settings' and 'env' must be tables, as in [settings].")
        if of_run:
            data.setdefault("kind", migrations.kind_of_config(data["algo"], own))
        if is_from_a_run:
            own = migrations.upgrade_settings(data.get("algo"), own)
        for name in data.keys() - settings.declared_fields(Config).keys():
            raise BadInput(
                f"{path} has an unknown key '{name}'.{suggest(name, settings.declared_fields(Config))} "
                "An algorithm's settings go under [settings], and the environment's under [env]."
            )
        try:
            return Config(env=env).override(own, **data)
        except BadInput as error:
            raise BadInput(f"In {path}, {error}") from None


def require_format(path: Path, version: object) -> None:
    if version != FORMAT:
        raise BadInput(f"{path} has format {version!r}, and this Optomotor reads format {FORMAT}. Upgrade Optomotor.")


def parse_assignments(assignments: list[str], option: str = "--set") -> dict[str, object]:
    """`--set KEY=VALUE` arguments. A sweep's options keep their values as text."""
    parsed: dict[str, object] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not name or not equals:
            raise BadInput(f"{option} takes KEY=VALUE, as in {option} learning_rate=3e-4, not '{assignment}'.")
        parsed[name] = settings.parse_value(text) if option == "--set" else text
    return parsed


def normalise_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")
