"""A real target and drafter, for a recording or a run. Both start with a small cache, for the caller to resize."""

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
from edgespec.verifier.lossy import Head


class ModelPair:
    def __init__(
        self, stack: ExitStack, target: str, small: str, texts: Sequence[str], rows: int, threads: int
    ) -> None:
        self._stack, self._large, self._small, self._threads = stack, target, small, threads
        self.target = self._open(target, TARGET_QUANT, SEQUENCES, rows)
        self.drafter = self.another_drafter()
        template, theirs = ChatTemplate(read_tokenizer(self.target)), read_tokenizer(self.drafter)
        self.vocabulary, self.padding = template.vocabulary, theirs.padding
        if problem := disagreement(theirs.vocabulary.ordinary, self.vocabulary.ordinary):
            raise UsageError(f"{problem}; pick a drafter from the target's family")
        self.prompts = [template.encode(Open(ChatPrompt.from_text(text))).prompt_token_ids for text in texts]

    def ready_for(self, head: Head) -> None:
        check_fit(head, fingerprint(pull(self._large, TARGET_QUANT)), self.target.state_size)
        self.target.keep_states()

    def another_drafter(self) -> Llama:
        return self._open(self._small, DRAFTER_QUANT, drafter.SEQUENCES, drafter.BATCH_ROWS)

    def _open(self, model: str, quant: str, sequences: int, rows: int) -> Llama:
        llama = Llama(
            pull(model, quant), cache_tokens=rows, sequences=sequences, batch_rows=rows, threads=self._threads
        )
        self._stack.enter_context(closing(llama))
        if llama.max_rollback_tokens is not None:
            raise UsageError(f"{model} is a recurrent or hybrid model, which is not simulated; pick a transformer")
        return llama
