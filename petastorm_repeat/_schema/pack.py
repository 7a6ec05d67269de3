"""`Pack`: how documents are packed into samples of one length."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from petastorm_repeat._checks import one_of, optional_whole_number, whole_number

LABELS, POSITIONS, SEGMENTS = "labels", "position_ids", "segment_ids"
IGNORED_LABEL = -100
_MOST_TOKENS = 1 << 24


@dataclass(frozen=True)
class Pack:
    """As a reader's `pack`, it makes each sample `length` tokens of several documents. A row is a document.

    A pack has the fields `field`, `labels` and `position_ids`, as int64, and `segment_ids`. A document, or
    the part of one that lies in the pack, is a segment. Segments count from 1, and 0 is padding. Positions
    start again at each segment. `labels` are a stored list of that name, even if `schema_fields` leaves it
    out, or else the tokens. They are -100 at each segment's first token, at padding, and in all of a pack
    that `is_padding`. Packs are the same in every epoch, and are shuffled, sharded, mixed and counted like
    rows.

    Other lists of numbers are packed alongside, and must be as long as the tokens. A single number that
    `schema_fields` or `row_id_field` asks for is repeated for each token of its document. Other columns are
    not read, and nor is `attention_mask`, which would let documents attend to each other. If footers show
    zeros in it, the documents were stored with padding, which is an error.

    Args:
        field: The column of tokens, a list of integers. A null or empty document adds nothing.
        length: The tokens in each pack, at most 2**24.
        method: "split" joins the documents in the order of storage and cuts them at `length`, so only the
            last pack is padded. "best_fit" keeps each document whole, and refuses one that is too long.
        length_field: A column with each document's number of tokens, which is faster to scan than the
            tokens. A number that proves wrong is an error.
        eos: A token to add after each document. Its label is ignored if that of the token before it is, and
            other lists repeat their last value for it.
        pad_value: The token that fills a pack. Other lists are filled with 0.
        flatten: Gives each batch in transformers' padding-free form: one row of all its tokens, with
            `seq_idx` in place of `segment_ids`, and `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and
            `max_length_k`.

    Raises:
        ValueError: An argument is not valid.
    """

    field: str
    length: int
    _: KW_ONLY
    method: Literal["split", "best_fit"] = "split"
    length_field: str | None = None
    eos: int | None = None
    pad_value: int = 0
    flatten: bool = False

    def __post_init__(self) -> None:
        for name, column in {"field": self.field, "length_field": self.length_field}.items():
            if not isinstance(column, str) and (column is not None or name == "field"):
                raise ValueError(f"A Pack's {name} must be a column's name, but got {column!r:.200}.")
        if self.field in (LABELS, POSITIONS, SEGMENTS):
            raise ValueError(f"A pack makes {self.field!r} itself, so give its tokens' column another name.")
        one_of("method", self.method, ("split", "best_fit"))
        checked = {
            "length": whole_number("A Pack's length", self.length, minimum=1),
            "eos": optional_whole_number("eos", self.eos, remedy="Pass the token's id, or None."),
            "pad_value": whole_number("pad_value", self.pad_value, remedy="Pass the token's id."),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.length > _MOST_TOKENS:
            raise ValueError(f"A Pack's length must be at most {_MOST_TOKENS}, but got {self.length}.")
