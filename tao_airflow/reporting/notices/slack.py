"""Posts a notice as Slack's incoming webhooks take it."""

import html
import re
from typing import Any

import aiohttp

from tao_airflow.compat.webhooks import Webhook
from tao_airflow.errors import Refused, Unavailable
from tao_airflow.job.credential_lint import scrub
from tao_airflow.state.notice import Notice

_TIMEOUT = aiohttp.ClientTimeout(total=10, connect=5)
_BEFORE_SENDING = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    ValueError,
)
_MAX_CHARS = 3000  # Of a section. Slack refuses the whole message for one that is longer, or empty.
_MAX_LINES, _MAX_LINE_CHARS = 10, 280
# Where a chat would see a mention or a link in bare text. A character without width goes there.
_ACTIVE = re.compile(r"(?<=\B@)(?=\w)|(?<=http:)|(?<=https:)|(?<=mailto:)|(?<=www)(?=\.)|(?<=\])(?=\()", re.IGNORECASE)
_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class NoAnswer(Unavailable):
    """The webhook may have got the notice."""


def payload_of(notice: Notice, link: str | None) -> dict[str, Any]:
    """Slack shows the blocks, and `text` only in a push notification. Other chats show `text`."""
    lines = "\n".join(f"| {_inert(line, _MAX_LINE_CHARS)}" for line in notice.log_lines[-_MAX_LINES:])
    fix = f"Fix: {notice.fix}" * bool(notice.fix)
    parts = [_inert(notice.title), _inert(notice.cause), lines, _inert(fix), _inert(notice.whose)]
    parts = [part for part in parts if part.strip()]
    texts: list[dict[str, Any]] = [{"type": "plain_text", "text": part, "emoji": False} for part in parts]
    if link:
        parts.append(html.escape(link, quote=False))
        texts.append({"type": "mrkdwn", "text": f"<{parts[-1]}|Open in Airflow>", "verbatim": True})
    blocks = [{"type": "section", "text": text} for text in texts]
    return {"text": "\n".join(parts), "blocks": blocks, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def _inert(text: str, limit: int = _MAX_CHARS) -> str:
    """Credentials are masked before the cut, after which one might not be known any more."""
    escaped = html.escape(_ACTIVE.sub("\u200b", scrub(_CONTROLS.sub("", text))), quote=False)
    return escaped if len(escaped) <= limit else re.sub(r"&\w*$", "", escaped[: limit - 1]) + "…"


async def post(webhook: Webhook, payload: dict[str, Any]) -> None:
    """aiohttp's errors and a server's answer may quote the URL, so neither is passed on."""
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session,
            session.post(webhook.url, json=payload, proxy=webhook.proxy, allow_redirects=False) as response,
        ):
            if 200 <= (status := response.status) < 300:
                return
            said = (await response.content.read(100)).decode(errors="replace")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        kind = Unavailable if isinstance(error, _BEFORE_SENDING) else NoAnswer
        raise kind(f"{webhook} does not answer ({type(error).__name__}). Check its address and the network.") from None
    is_slacks_code = re.fullmatch(r"[a-z]+(_[a-z]+)+", said) and said not in str(webhook.url)
    problem = f"{webhook} answered {status}{f' {said}' * bool(is_slacks_code)}."
    if status >= 500 or status in (408, 429):
        raise Unavailable(problem)
    raise Refused(f"{problem} Check its URL, and that its channel still exists.")
