"""Reading once what several prompts start with.

Keys and values can be trimmed to any length. A recurrent state cannot, and a window only within the pages
that it still has. So such a model stores its context at checkpoints, where other prompts are likely to go on.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from qbench._decoding.answer import Answer
from qbench._decoding.prefixes import Prefixes, shared_length
from qbench._decoding.runner import Runner

_WORTH_WAITING = 8  # tokens that a prompt would otherwise read a second time
_WINDOW_REACH = 1024  # the last so many tokens of a prompt keep their windows
_OPENING = 32  # tokens at most, with which a chat template opens an answer
_QUESTION, _DOCUMENT = 64, 256  # the tokens that a question may have, after a text of at least so many


class Sharing:
    def __init__(self, runner: Runner, controls: Collection[int]) -> None:
        """`controls` are the special tokens."""
        self._runner, self._cache, self._controls = runner, runner.cache, controls
        self.prefixes = Prefixes(runner.cache)

    def attach(self, answer: Answer, earlier: Sequence[Answer]) -> None:
        """Start it from the longest prefix that has been read, or behind one who is about to read more."""
        start, is_long = answer.ids[:-1], self._runner.takes_long_rope(len(answer.ids))
        contexts = [answer.context, *(each.context for each in earlier)]
        answer.context = context = self.prefixes.longest(start, is_long, contexts)
        if not answer.count:
            answer.cached_tokens = context.length
        packed, least = start.tobytes(), context.length + max(1, min(_WORTH_WAITING, answer.unread - 1))
        answer.leader, branch = None, 0
        for other in earlier:
            if self._runner.takes_long_rope(len(other.ids)) == is_long and (
                length := shared_length(other.ids.tobytes(), packed, least)
            ):
                branch = max(branch, length)
                if other.context.length < length:
                    answer.leader, least = (other, length), length + 1
        if self._cache.can_always_trim:
            return
        if answer.leader:
            answer.leader[0].checkpoints.add(answer.leader[1])
        # Where it parts from a text that could not be trimmed, a third prompt may do so too.
        stored = (shared_length(each.packed_ids, packed, least) for each in self.prefixes.stored)
        answer.checkpoints |= {max([branch, *stored]), *self._likely_branches(answer.request.ids)}
        answer.origin = context
        answer.anchor = None if answer.count else max(0, len(answer.ids) - _WINDOW_REACH)

    def readable(self, answer: Answer, running: Sequence[Answer]) -> int:
        """How many of its tokens the next step may read."""
        if answer.leader:
            leader, length = answer.leader
            if leader.serial and not leader.is_done and leader.context.length < length:
                return 0
            self.attach(answer, [each for each in running if 0 < each.serial < answer.serial])
            return self.readable(answer, running)
        past = answer.context.length
        return min([len(answer.ids), *(each for each in answer.checkpoints if each > past)]) - past

    def remember(self, answer: Answer) -> None:
        """As it ends. The checkpoint from which it started stays fresh for the next prompt."""
        self.prefixes.store(answer.origin)
        self.prefixes.store(answer.context)

    def _likely_branches(self, prompt: Sequence[int]) -> list[int]:
        length = len(prompt)
        specials = [at for at, token in enumerate(prompt) if token in self._controls]
        system_end = [at for at in specials if at > _WORTH_WAITING][:1]
        if not self._cache.recurrent:
            return [length, *(at for at in system_end if at < length - _WINDOW_REACH)]
        # A chat template may open an answer otherwise once that is a past turn.
        opening = [at for at in specials[-1:] if at >= length - _OPENING]
        question = [length - _QUESTION] * (length >= _DOCUMENT + _QUESTION)
        return [*system_end, *question, *opening, length - 1]  # the last for the same prompt again
