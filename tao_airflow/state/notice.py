"""What people are told through a webhook, and how far its sending has come."""

from msgspec import Struct

from tao_airflow.state.attempt import FORMAT_VERSION

NOTICE_SECONDS = 86400  # For how long something is news.


class Notice(Struct, frozen=True, kw_only=True):
    """All of it is plain text, and may be a user's."""

    key: str  # Of the notices with one key, a webhook gets only the first.
    title: str
    cause: str
    log_lines: tuple[str, ...] = ()
    fix: str = ""
    whose: str = ""
    page: str | None = None  # Its path within the page.
    airflow: str = ""  # The base URL of the Airflow that has the page, if its job knows that.
    may_pass: bool = False  # It tells of a state, such as a wait, and is no news once that is over.


class Letter(Struct, kw_only=True):
    """A notice on its way to one webhook."""

    format_version: int = FORMAT_VERSION
    conn_id: str
    notice: Notice
    written_at: float
    claimed_by: str = ""
    claimed_until: float = 0.0
    posts: int = 0  # Those that may have arrived.
