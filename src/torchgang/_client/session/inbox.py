"""What a session's ranks have said. The job's thread keeps it up to date, and opens no pickle."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torchgang._client.display.folding import FoldingConsole
from torchgang._os.sync import Notifier
from torchgang._protocol import messages as m
from torchgang._protocol import session as said
from torchgang._protocol.events import Began, Outcome, Retrying
from torchgang._protocol.frames import Decoder, frame
from torchgang._worker.session.pieces import IncomingValue


@dataclass
class RankState:
    rank: int
    decoder: Decoder = field(default_factory=Decoder)
    is_ready: bool = False
    has_left: bool = False
    marks: dict[str, str] = field(default_factory=dict)  # of its variables
    taken: tuple[int, int] = (0, 0)  # the call and the piece
    progress: said.RankProgress | None = None
    value: IncomingValue = field(default_factory=IncomingValue)
    answer: said.RankAnswer = field(default_factory=lambda: said.RankAnswer(0, 0))
    answered_at: int = 0  # by the count of events


class SessionInbox:
    """A subscriber of the job. It does not refer to the session, which can so be collected."""

    write: Callable[[int, int, str, bytes], object]  # the job's

    def __init__(self, display: FoldingConsole) -> None:
        self.ranks: list[RankState] = []  # a new list for each attempt
        self.attempt = self.events = self.outputs = 0
        self.last_failure: Outcome | None = None
        self.changed = Notifier()
        self._display = display

    def __call__(self, event: m.Message, body: bytes) -> None:
        match event:
            case Began():
                self.attempt, self.ranks = event.attempt, list(map(RankState, range(event.workers)))
            case Retrying():
                self.last_failure, self.ranks = event.failed, []
            case m.Chunk(stream=m.STDOUT | m.STDERR):
                self.outputs += 1
            case m.Chunk(stream=m.SESSION) if event.attempt == self.attempt and self.ranks:
                for message, data in (state := self.ranks[event.rank]).decoder.feed(body):
                    self._hear(state, message, data)
            case m.Finished() if event.attempt == self.attempt and self.ranks:
                self.ranks[event.rank].has_left = True
        self.events += 1
        self.changed.notify()

    def _hear(self, state: RankState, message: m.Message, body: bytes) -> None:
        match message:
            case said.SessionReady():
                state.is_ready = True
            case said.PieceTaken(call, piece):
                state.taken = call, piece
            case said.ValuePiece():
                state.value = state.value.plus(message.piece, body)
            case said.RankAnswer():
                state.value, state.answered_at = state.value.plus(message.piece, body), self.events
                state.marks = state.marks if message.marks is None else message.marks
                state.answer = message
            case said.RankProgress():
                state.progress = message
            case said.RichOutput():
                self._display.rich.append((self.outputs, state.rank, message.data))
                self.write(self.attempt, state.rank, m.SESSION, frame(said.RichOutputTaken()))
