"""BERT's vocab.txt, which NeMo's T5 recipe uses by default."""

from trtllm_export.sources.tokenizers.vocabulary import AddedToken, Json, Vocabulary, read_text, unusable
from trtllm_export.storage.files import File

EXPECTED = "a WordPiece vocab.txt"


class WordPieceVocabulary(Vocabulary):
    kind = "WordPiece"

    def __init__(self, file: File, lowercase: bool) -> None:
        self.file = file
        self.lowercase = lowercase
        self.ids = {token: index for index, token in enumerate(read_text(file, EXPECTED).rstrip("\n").split("\n"))}
        if "[UNK]" not in self.ids:
            raise unusable(file, EXPECTED, "It has no [UNK] line")
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "cls", "sep", "mask")}
        self.roles = {role: token for role, token in roles.items() if token in self.ids}

    def stages(self, added: list[AddedToken]) -> Json:
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
        return {
            "normalizer": {"type": "BertNormalizer", **cleaning, "lowercase": self.lowercase},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {
                "type": "WordPiece",
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
                "vocab": self.ids_with(added),
            },
        }
