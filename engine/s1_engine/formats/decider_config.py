"""Reads decider_config.json. Each setting that decides an answer is honoured or refused."""

import math

from s1_engine.formats.config import Config

CONFIG_FILE = "decider_config.json"


class DeciderConfig:
    """Keys that its maker's code does not read either, such as notes on training, are ignored."""

    def __init__(self, config: Config) -> None:
        values = config.values
        config.require_off("schema_first", "second_reading")
        implied = "chat" if values.get("chat_template") is True else "plain"
        self.is_chat = config.one_of("layout", implied, "plain", "chat") == "chat"
        if not self.is_chat and values.get("chat_template"):
            raise config.refusal("chat_template", 'does not go with the layout "plain"')
        self.version = str(values.get("version", "dev"))
        self.has_isolated_levels = bool(values.get("isolated_levels"))
        self.neutralizes_none = bool(values.get("neutralize_none", True))
        self.takes_images = bool(values.get("images", config.path.with_name("vision").is_dir()))

        self._by_type = config.temperatures("temperature_by_type")
        self._by_options: list[float] = []
        if values.get(name := "temperature_by_options") is not None:
            line = config.nested(name, ("a", "b", "min"))
            if values.get("temperature_by_type") or not line.values.keys() >= {"a", "b"}:
                cause = "needs both a and b, and does not go with temperature_by_type"
                raise config.refusal(name, cause)
            self._by_options = [line.number(key, 0, above=-math.inf) for key in "ab"]
            self._by_options.append(line.number("min", 0.05))

    def temperature(self, type: str, num_options: int) -> float:
        if not self._by_options:
            return self._by_type[type]
        a, b, least = self._by_options
        return max(least, a + b * math.log(max(num_options, 2)))
