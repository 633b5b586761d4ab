"""Any stock instruct model, in decider's chat layout with the checkpoint's own template."""

from s1_engine.core.files import read_json
from s1_engine.core.settings import Modality
from s1_engine.formats.config import Config
from s1_engine.formats.decider import Decider
from s1_engine.formats.decider_config import CONFIG_FILE


class Chat(Decider):
    markers = ()  # Nothing says that a model was not trained on another prompt, so users must ask.
    own_files = (CONFIG_FILE,)

    def read_config(self) -> Config:
        """A decider keeps its other settings, as it does when its maker's server is told this."""
        path = self.folders.model / CONFIG_FILE
        values = read_json(path) if path.exists() else {"neutralize_none": False, "images": False}
        return Config(path, values | {"layout": "chat"})

    def model_name(self, checkpoint: str, modality: Modality) -> str:
        return checkpoint
