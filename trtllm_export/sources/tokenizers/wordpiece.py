"""BERT's vocab.txt, which NeMo's T5 recipe uses by default."""

from trtllm_export.sources.tokenizers.vocabulary import AddedToken, Frame, Json, Vocabulary, read_text, unusable
from trtllm_export.storage.files import File

EXPECTED = "a WordPiece vocab.txt"


def bert_normalizer(lowercase: bool, strip_accents: bool | None = None, split_chinese: bool = True) -> Json:
    cleaning = {"clean_text": True, "handle_chinese_chars": split_chinese, "strip_accents": strip_accents}
    return {"type": "BertNormalizer", **cleaning, "lowercase": lowercase}


class WordPieceVocabulary(Vocabulary):
    kind = "WordPiece"

    def __init__(self, file: File, normalizer: Json) -> None:
        self.file = file
        self.normalizer = normalizer
        self.ids = {token: index for index, token in enumerate(read_text(file, EXPECTED).rstrip("\n").split("\n"))}
        if "[UNK]" not in self.ids:
            raise unusable(file, EXPECTED, "It has no [UNK] line")
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "cls", "sep", "mask")}
        self.roles = {role: token for role, token in roles.items() if token in self.ids}

    def post_processor(self, added: list[AddedToken], frame: Frame) -> Json:
        if not (frame.before and frame.after):
            return super().post_processor(added, frame)
        ids, first, last = self.ids_with(added), frame.before[0], frame.after[0]
        return {"type": "BertProcessing", "cls": (first, ids[first]), "sep": (last, ids[last])}

    def stages(self, added: list[AddedToken]) -> Json:
        return {
            "normalizer": self.normalizer,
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
