"""What opens over the dashboard: a pager with tabs, and the questions."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from ftsup.protocol.faults import FAULT_KINDS
from ftsup.tui.pages import Page


def _box(title: str, keys: str, classes: str) -> Vertical:
    box = Vertical(classes=f"dialog {classes}")
    box.border_title, box.border_subtitle = Content(title), Content(keys)
    return box


class Pager(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,enter,question_mark", "dismiss"),
        Binding("tab,right,l", "turn(1)", priority=True),
        Binding("shift+tab,left,h", "turn(-1)", priority=True),
        Binding("j", "scroll('down')"),
        Binding("k", "scroll('up')"),
        Binding("g", "scroll('home')"),
        Binding("G", "scroll('end')"),
    ]

    def __init__(self, title: str, pages: list[Page], first: int = 0) -> None:
        super().__init__()
        self._heading, self._pages, self._index = title, pages, first
        self._text: Text | None = None

    def compose(self) -> ComposeResult:
        keys = "tab next · j k scroll · esc close" if len(self._pages) > 1 else "esc close"
        with _box(self._heading, keys, "pager"):
            yield Static(id="tabs")
            with VerticalScroll():
                yield Static(id="page")

    def on_mount(self) -> None:
        self.action_turn(0)
        self.set_interval(0.5, self._reread)

    def action_turn(self, by: int) -> None:
        self._index = (self._index + by) % len(self._pages)
        tabs = [
            (f" {name} ", "bold $background on $primary" if index == self._index else "$secondary")
            for index, (name, _, _) in enumerate(self._pages)
        ]
        self.query_one("#tabs", Static).update(Content.assemble(*tabs))
        self._reread()
        scroll = self.query_one(VerticalScroll)
        # An anchored view follows its end until the reader scrolls away.
        scroll.anchor(from_end := self._pages[self._index][2])
        if not from_end:
            scroll.scroll_home(animate=False)

    def action_scroll(self, where: str) -> None:
        getattr(self.query_one(VerticalScroll), f"scroll_{where}")(animate=False)

    def _reread(self) -> None:
        text = self._pages[self._index][1]()
        if text != self._text:
            self._text = text
            self.query_one("#page", Static).update(text)


class Confirm(ModalScreen[bool]):
    """Only `y` agrees, so that a key pressed twice cannot."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("n,escape,q", "dismiss(False)"),
    ]

    def __init__(self, title: str, question: str) -> None:
        super().__init__()
        self._heading, self._question = title, question

    def compose(self) -> ComposeResult:
        with _box(self._heading, "y yes · n no", "question"):
            yield Static(Content(self._question))


class ChooseFault(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q", "dismiss(None)"),
        Binding("j", "move('down')"),
        Binding("k", "move('up')"),
    ]

    def __init__(self, rank: int, host: str | None) -> None:
        super().__init__()
        self._target, self._effects = f"rank {rank}", FAULT_KINDS
        if host is not None:
            self._target += f" on {host}"
            self._effects = FAULT_KINDS | {"container": "its whole host dies at once"}

    def compose(self) -> ComposeResult:
        options = [
            Option(Content.assemble((f"{kind:<11}", "bold"), effect), id=kind)
            for kind, effect in self._effects.items()
        ]
        with _box(f"Inject a fault into {self._target}", "enter choose · esc cancel", "question"):
            yield OptionList(*options)

    def action_move(self, where: str) -> None:
        getattr(self.query_one(OptionList), f"action_cursor_{where}")()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_id)


class AskRank(ModalScreen[int | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks

    def compose(self) -> ComposeResult:
        with _box("Go to rank", "enter go · esc cancel", "question"):
            yield Input(placeholder=f"0 to {self._ranks - 1}", restrict="[0-9]{0,6}", compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(int(event.value) if event.value else None)
