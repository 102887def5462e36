"""The servers that edgespec is compared with, and the settings among which a benchmark looks for each one's best."""

from typing import NamedTuple


class Setting(NamedTuple):
    flags: str
    # The quantisation of the draft model that these flags need, or "" if they need none.
    draft_quant: str = ""

    @property
    def label(self) -> str:
        """Saved runs name a setting by this."""
        return f"{self.flags}, with the draft model at Q4_0" if self.draft_quant == "Q4_0" else self.flags


class PeerKind(NamedTuple):
    name: str
    # The flags that it always gets.
    flags: str
    # `--quick` tries only the first.
    settings: tuple[Setting, ...]
    # The settings that may be the best for several users, and for a long context.
    batch_settings: tuple[Setting, ...]
    long_settings: tuple[Setting, ...]


PLAIN = Setting("")

# On a CPU, llama-server's matmul works on four rows at a time, so it does best with 3 or 7 drafted tokens.
# Its flash attention is faster on short prompts and slower on long ones.
_LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
_HASH_LOOKUP = "--spec-type ngram-mod --spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 3"
_DRAFT_MODEL = "--spec-type draft-simple --spec-draft-sampling probabilistic --spec-draft-n-max"
_BOTH = (
    "--spec-type ngram-simple,draft-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3 "
    "--spec-draft-sampling probabilistic --spec-draft-n-max 3"
)
LLAMA_SERVER = PeerKind(
    name="llama-server",
    flags="",
    settings=(
        Setting(f"{_LOOKUP} --flash-attn off"),
        Setting(_LOOKUP),
        Setting("--flash-attn off"),
        Setting("--spec-type ngram-mod --flash-attn off"),
        Setting(f"{_HASH_LOOKUP} --flash-attn off"),
        Setting(f"{_DRAFT_MODEL} 3", "Q8_0"),
        Setting(f"{_DRAFT_MODEL} 3 --flash-attn off", "Q8_0"),
        Setting(f"{_DRAFT_MODEL} 3 --flash-attn off", "Q4_0"),
        Setting(f"{_BOTH} --flash-attn off", "Q4_0"),
        Setting(f"{_DRAFT_MODEL} 7 --spec-draft-p-min 0.6 --flash-attn off", "Q8_0"),
    ),
    batch_settings=(
        Setting(f"{_HASH_LOOKUP} --flash-attn off"),
        Setting(f"{_BOTH} --flash-attn off", "Q4_0"),
        Setting("--flash-attn off"),
        Setting("--flash-attn on"),
    ),
    long_settings=(
        Setting(f"{_HASH_LOOKUP} --flash-attn off"),
        Setting(f"{_BOTH} --flash-attn off", "Q4_0"),
        Setting(f"{_HASH_LOOKUP} --flash-attn on"),
    ),
)

_IK_LOOKUP = "--spec-type ngram-mod:n_max=4,n_min=1,ngram_size_n=3"
IK_LLAMA = PeerKind(
    name="ik_llama.cpp",
    flags="--run-time-repack",
    settings=(
        Setting("--spec-type draft:n_max=3,p_min=0.4", "Q4_0"),
        Setting("--spec-type draft:n_max=3,p_min=0.4", "Q8_0"),
        Setting("--spec-type draft:n_max=2,p_min=0", "Q4_0"),
        Setting("--spec-type draft:n_max=3,p_min=0", "Q4_0"),
        Setting("--spec-type draft:n_max=6,p_min=0.6", "Q4_0"),
        Setting(f"{_IK_LOOKUP} --spec-type draft:n_max=3,p_min=0.4", "Q4_0"),
        Setting(_IK_LOOKUP),
        Setting("--spec-type ngram-simple:n_max=3,ngram_size_n=3,ngram_size_m=3"),
    ),
    # With more than one slot, it refuses to start with any kind of speculation.
    batch_settings=(PLAIN,),
    long_settings=(PLAIN,),
)
