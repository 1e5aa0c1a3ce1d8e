"""The live view of a chat: the screen of a run, above a line that can always be typed in."""

import io
from collections.abc import Callable
from typing import TextIO

import anyio
from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import ANSI, AnyFormattedText
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from ._screen import Screen
from ._text import safe
from ._views import PipeAwareConsole, fit_to

_REDRAW_SECONDS = 0.2
_MIN_REDRAW_SECONDS = 0.03
_MAX_OPEN_LINE_ROWS = 10
_TYPING_PAUSE_SECONDS = 1.5


class ChatScreen(Screen):
    """Owns the terminal while a chat lasts.

    At the bottom stand the unfinished line of text, the status lines and the input line, which
    prompt_toolkit redraws. Finished lines wait in a buffer, and are written above those just before
    each redraw.

    Attributes:
        on_command: Is offered each line first, as it was typed, and says whether it took it.
        on_line: Gets each other line that is entered, unless it answers a question.
        on_interrupt: Is called for Ctrl-C, when there is no typed text for it to clear.
    """

    may_block = False

    def __init__(self, out: TextIO, err: TextIO) -> None:
        super().__init__(out, err)
        self.on_command: Callable[[str], bool] = lambda line: False
        self.on_line: Callable[[str], None] = lambda line: None
        self.on_interrupt: Callable[[], None] = lambda: None
        self._finished_lines = io.StringIO()
        self.console = PipeAwareConsole(
            file=self._finished_lines,
            force_terminal=self.console.is_terminal,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._open_line = ""
        self._prompt = "> "
        self._on_answer: Callable[[str], None] | None = None
        self._input = Buffer(multiline=False, history=InMemoryHistory(), accept_handler=self._enter)
        self._application = self._make_application()
        fit_to(self.console, self._out)

    async def take_input(self) -> None:
        """Read and draw until Ctrl-D. Cancellation gives the terminal back too."""
        await self._application.run_async(handle_sigint=False, set_exception_handler=False)

    def remember(self, line: str) -> None:
        """Add a line to those that the up arrow brings back."""
        self._input.history.append_string(line)

    async def ask(self, question: str) -> str | None:
        """Put the question in the input line. What was being typed there comes back afterwards."""
        # The end of a word that is being typed, such as the y of "why", must not be the answer.
        typed = ""
        while self._input.text not in ("", typed):
            typed = self._input.text
            await anyio.sleep(_TYPING_PAUSE_SECONDS)

        answers: list[str] = []
        answered = anyio.Event()
        draft = self._input.document
        prompt = self._prompt

        def take(line: str) -> None:
            answers.append(line)
            answered.set()

        self._input.reset()
        self._prompt = question
        self._on_answer = take
        self._application.invalidate()
        try:
            await answered.wait()
        finally:
            self._on_answer = None
            self._prompt = prompt
            self._input.reset(draft)
        return answers[0]

    def aside(self, line: str) -> None:
        """Show a line of stderr among the others."""
        self.say(line, "dim")
        self._write_unless_drawing()

    def answer(self, text: str) -> None:
        """Show the answer unless it has streamed."""
        if not self._reply_has_text:
            self.say(text)

    def say(self, text: str, style: str = "") -> None:
        """Show a line in full. The terminal wraps it."""
        super().say(text, style)
        self._application.invalidate()

    def close(self) -> None:
        """Write the lines that are left."""
        super().close()
        self._write_unless_drawing()

    # Input

    def _make_application(self) -> Application[None]:
        output = create_output(self._out)
        if isinstance(output, Vt100_Output):
            output.enable_cpr = False  # the cursor's row would be out of date after each new line
        typing = BufferControl(
            self._input, input_processors=[BeforeInput(lambda: self._prompt, style="bold")]
        )
        windows = [
            Window(
                FormattedTextControl(self._unfinished), wrap_lines=True, dont_extend_height=True
            ),
            Window(FormattedTextControl(self._status), dont_extend_height=True),
            Window(typing, wrap_lines=True, dont_extend_height=True),
        ]
        return Application(
            layout=Layout(HSplit(windows), focused_element=self._input),
            key_bindings=self._key_bindings(),
            output=output,
            erase_when_done=True,
            refresh_interval=_REDRAW_SECONDS,
            min_redraw_interval=_MIN_REDRAW_SECONDS,
            before_render=lambda _: self._write_above(),
        )

    def _key_bindings(self) -> KeyBindings:
        keys = KeyBindings()

        @keys.add("c-c")
        def interrupt(event: KeyPressEvent) -> None:
            if self._input.text:
                self._input.reset()
            else:
                self.on_interrupt()

        @keys.add("c-d")
        def leave(event: KeyPressEvent) -> None:
            if self._input.text:
                self._input.delete()
            elif not event.app.is_done:
                event.app.exit()

        @keys.add("escape", "enter")
        def begin_line(event: KeyPressEvent) -> None:
            self._input.insert_text("\n")

        return keys

    def _enter(self, buffer: Buffer) -> bool:
        """Returns whether the text stays in the input line, as prompt_toolkit asks."""
        line = buffer.text.strip()
        self.say(f"{self._prompt}{line}", "bold")
        if self.on_command(buffer.text):
            return False
        on_answer = self._on_answer
        if on_answer:
            self._on_answer = None
            buffer.document = Document()  # so that a `y` does not enter the history
            on_answer(line)
        else:
            self.on_line(line)
        return False

    # Output

    def _unfinished(self) -> AnyFormattedText:
        with self._lock:
            style = "italic dim" if self._open_line_style else ""
            text = self._open_line[-_MAX_OPEN_LINE_ROWS * self.console.width :]
            return [(style, text.expandtabs())]

    def _status(self) -> AnyFormattedText:
        with self._lock, self.console.capture() as capture:
            for line in self._status_lines():
                self.console.print(line, no_wrap=True, overflow="ellipsis")
        return ANSI(capture.get().removesuffix("\n"))

    def _write_above(self) -> None:
        with self._lock:
            fit_to(self.console, self._out)
            if self._finished_lines.tell():
                self._application.renderer.erase()
                self._write_finished_lines()

    def _write_unless_drawing(self) -> None:
        with self._lock:
            if not self._application.is_running:
                self._write_finished_lines()

    def _write_finished_lines(self) -> None:
        self._out.write(self._finished_lines.getvalue())
        self._out.flush()
        self._finished_lines.seek(0)
        self._finished_lines.truncate()

    def _start_redrawing(self) -> None:
        """prompt_toolkit does."""

    def _flow(self, text: str, style: str) -> None:
        if self._open_line_style != style:
            self._make_room()
        *whole, self._open_line = (self._open_line + safe(text.replace("\r", ""))).split("\n")
        for line in whole:
            self.console.out(line, style=style)
        self._open_line_style = style if self._open_line else None
        self._application.invalidate()

    def _make_room(self) -> None:
        if self._open_line:
            self.console.out(self._open_line, style=self._open_line_style)
        self._open_line = ""
        self._open_line_style = None
        self._application.invalidate()
