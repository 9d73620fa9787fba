"""`convert_all.py LLAMACPP FOLDER...` runs llama.cpp's converter on each folder, importing torch only once.

The converter knows each family's real tokenizers by their hashes, so here all families take the folder's SentencePiece
model. Nothing else about it changes.
"""

import json
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402

for folder in folders:
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)
    converter.set_vocab = converter._set_vocab_sentencepiece
    sys.argv[1:] = [str(folder), "--outtype", "f32", "--model-name", "tiny", "--outfile", f"{folder}.gguf"]
    if architecture.startswith(("Qwen3Next", "Qwen3_5")):
        sys.argv.append("--no-mtp")
    convert_hf_to_gguf.main()
