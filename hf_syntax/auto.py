"""Register SET and the key-phrase tagger with the Auto classes of transformers."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from .models.keyphrase.model import KeyphraseConfig, KeyphraseTagger
from .models.language_model import SETForCausalLM, SETModel
from .models.set.configuration_set import SETConfig
from .tokenization.tree_actions import TreeActionTokenizer

AutoConfig.register(SETConfig.model_type, SETConfig)
AutoTokenizer.register(SETConfig, TreeActionTokenizer)
AutoModel.register(SETConfig, SETModel)
AutoModelForCausalLM.register(SETConfig, SETForCausalLM)
AutoConfig.register(KeyphraseConfig.model_type, KeyphraseConfig)
AutoModel.register(KeyphraseConfig, KeyphraseTagger)
