"""Loads a real target model and draft model, for a recording or for a run on real models."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from edgespec.chat.template import ChatTemplate
from edgespec.chat.vocabulary import disagreement
from edgespec.core.errors import UsageError
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.models import drafter
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.server.head_file import check_fit
from edgespec.server.startup import SEQUENCES, fingerprint
from edgespec.verifier import draft_passes
from edgespec.verifier.lossy import Head


class ModelPair:
    """Both models, with `texts` tokenized as chat prompts. `stack` closes the models.

    `rows` is the target's largest batch. Each model starts with a tiny KV cache, which the caller must resize.
    """

    def __init__(
        self, stack: ExitStack, target_model: str, draft_model: str, texts: Sequence[str], rows: int, threads: int
    ) -> None:
        self._stack = stack
        self._target_model = target_model
        self._draft_model = draft_model
        self._threads = threads
        self.target = self._open(target_model, TARGET_QUANT, SEQUENCES, rows)
        self.drafter = self.another_drafter()

        template = ChatTemplate(read_tokenizer(self.target))
        draft_tokenizer = read_tokenizer(self.drafter)
        if problem := disagreement(draft_tokenizer.vocabulary.ordinary, template.vocabulary.ordinary):
            raise UsageError(f"{problem}; pick a drafter from the target's family")
        self.vocabulary = template.vocabulary
        # The draft model's ids that are not tokens, and must never be drafted.
        self.padding = draft_tokenizer.padding
        self.prompts = [template.encode(Open(ChatPrompt.from_text(text))).prompt_token_ids for text in texts]

    def ready_for(self, head: Head) -> None:
        """Checks that this WISV head was trained for the target, and makes the target keep its hidden states."""
        check_fit(head, fingerprint(pull(self._target_model, TARGET_QUANT)), self.target.state_size)
        self.target.keep_states()

    def another_drafter(self) -> Llama:
        """Loads one more copy of the draft model, with a KV cache of its own."""
        return self._open(self._draft_model, DRAFTER_QUANT, drafter.SEQUENCES, drafter.BATCH_ROWS)

    def server_drafter(self) -> drafter.DecoderServerDrafter:
        """Loads the draft model for the server. A profile times the whole vocabulary, so none of it is pruned."""
        llama = self._open(self._draft_model, DRAFTER_QUANT, draft_passes.SEQUENCES, drafter.BATCH_ROWS)
        llama.resize(draft_passes.CACHE_TOKENS)
        return drafter.DecoderServerDrafter(
            llama, draft_passes.SLOTS, draft_passes.SEQUENCES, self.padding, may_prune=False
        )

    def _open(self, model: str, quant: str, sequences: int, rows: int) -> Llama:
        llama = Llama(
            pull(model, quant), cache_tokens=rows, sequences=sequences, batch_rows=rows, threads=self._threads
        )
        self._stack.enter_context(closing(llama))
        if llama.max_rollback_tokens is not None:
            raise UsageError(f"{model} is a recurrent or hybrid model, which is not simulated; pick a transformer")
        return llama
