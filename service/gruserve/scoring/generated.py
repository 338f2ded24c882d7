"""The table of `--generate`: a row for each new frame, or one for each series if its frames spell a text."""

from typing import Any

from gruserve.bundle.processing import Generate
from gruserve.engine.answer import Answer
from gruserve.engine.codec import Codec
from gruserve.generation.feedback import Feedback
from gruserve.generation.generator import with_defaults
from gruserve.scoring.columns import titles_of


class GeneratedColumns:
    def __init__(self, codec: Codec, asked: Generate) -> None:
        asked = with_defaults(asked, codec)
        feedback = Feedback(codec, asked.input, asked.output, asked.feedback)
        name, self._codec = feedback.input.name, codec
        names = codec.describe(feedback.input).get("features") or titles_of(
            name, 1 if feedback.picks else feedback.width, ()
        )
        self.titles = ["text"] if name in codec.tokens else ["ahead", *names]

    def rows(self, answer: Answer) -> list[list[Any]]:
        """For a prediction of one row."""
        members = self._codec.present(Answer({}, generated=answer.generated, fed=answer.fed))
        if "text" in members:
            return [members["text"]]
        return [[str(ahead), *frame.ravel().astype(str)] for ahead, frame in enumerate(members["generated"][0], 1)]
