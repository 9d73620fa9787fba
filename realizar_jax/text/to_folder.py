"""A tokenizer as the files of a Hugging Face checkpoint."""

import json
import re

from realizar_jax.errors import UnsupportedError
from realizar_jax.text.from_folder import TOKENIZER_FILES, template_file
from realizar_jax.text.gguf_keys import ROLES
from realizar_jax.text.tokenizer import Tokenizer

STALE_FILES: dict[str, bytes | None] = dict.fromkeys(name for name in TOKENIZER_FILES if name != "config.json")


def folder_files(tokenizer: Tokenizer) -> dict[str, bytes | None]:
    """Each file's path in the folder and its content. None marks a file that another tokenizer may have left there."""
    # This class takes tokenizer.json as it is, where a family's own would substitute its rules and special tokens.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {name: tokenizer.special_tokens.get(name) for name in ROLES}
    files = {"tokenizer.json": tokenizer.to_json(), "tokenizer_config.json": json.dumps(config, indent=2)}
    for name, source in tokenizer.chat_templates.items():
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise UnsupportedError(f"the chat template's name {name[:100]!r} cannot be a file's name")
        files[template_file(name)] = source
    return STALE_FILES | {name: text.encode() for name, text in files.items()}
