"""The gate's grader: how near a new answer is to the reference."""

from dataclasses import dataclass
from functools import partial

from promptlab.errors import PromptlabError, listing
from promptlab.files import digest
from promptlab.graders import keyless
from promptlab.graders.questions import PLACEHOLDERS, SIMILARITY, similarity_request
from promptlab.graders.replies import Similarity, read_similarity
from promptlab.inputs.prompts import Case
from promptlab.inputs.settings import Model
from promptlab.models.session import Session

_CERTAIN = 0.9


@dataclass(frozen=True)
class Scorer:
    judge: Model
    own_prompt: str | None
    threshold: float

    def __post_init__(self) -> None:
        if self.own_prompt is None:
            return
        if self.judge.local:
            raise PromptlabError(
                f"The local judge takes no judge_prompt. Remove it, or set `{keyless.HOSTED_JUDGE}`."
            )
        if lacking := [name for name in PLACEHOLDERS[1:3] if name not in self.own_prompt]:
            raise PromptlabError(
                f"judge_prompt lacks {listing(lacking)}, so the judge would not see that text. Add it."
            )

    @property
    def prompt_hash(self) -> str:
        return digest((self.own_prompt or SIMILARITY).strip())

    async def score(self, session: Session, case: Case, answer: str) -> tuple[Similarity, str | None, str]:
        """The verdict, the version of the judge that gave it, and any defaults that the judge refused."""
        if self.judge.local:
            found = await keyless.score(session, self.judge, case, answer, against_reference=True)
            # KS would take a move from 0.997 to 0.992 for drift, though it is only a change of wording.
            value = 1.0 if found.value >= _CERTAIN else found.value
            return Similarity(value, found.reason, None), keyless.identity(), ""
        request = similarity_request(self.judge, case, answer, self.own_prompt, self.threshold)
        read = partial(read_similarity, answers=[answer])
        reply = await session.ask(request, read)
        return read(reply.text), reply.model, reply.dropped
