"""A client for the OpenAI-compatible chat completions API of vLLM, Ollama and llama.cpp."""

import json
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError
from urllib3.util import Retry

from egoground.errors import InputError

MAX_REPLY_BYTES = 1 << 20
RETRY_POLICY = Retry(
    total=5,
    connect=2,
    read=1,
    backoff_factor=1,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)


@dataclass(frozen=True)
class ChatClient:
    endpoint: str
    """The base URL, to which `/chat/completions` is appended."""
    model: str
    api_key: str | None = field(default=None, repr=False)
    temperature: float = 0.7
    max_tokens: int = 128
    timeout_s: float = 300.0

    def __post_init__(self) -> None:
        try:
            url = urlsplit(self.endpoint)
            is_valid_url = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_valid_url = False
        # Error messages include the endpoint, so it must not contain credentials.
        if not is_valid_url or set("@?#") & set(self.endpoint):
            raise InputError(
                "--endpoint must be an http or https URL without credentials, query or fragment, "
                "such as http://localhost:8000/v1. Set the API key in the --key-variable variable."
            )
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError(
                "The API key contains whitespace or a non-ASCII character. Set the --key-variable "
                "variable again."
            )

    def request_completion(self, messages: list[dict[str, str]], seed: int) -> str:
        """Return the completion of `messages`, or "" if it was truncated at `max_tokens`."""
        payload = {
            "model": self.model,
            "messages": messages,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "seed": seed,
        }
        status_code, body = self._post_request(payload)
        try:
            choice = json.loads(body)["choices"][0] if status_code == 200 else None
            text = choice["message"]["content"] or ""  # type: ignore[index]
            is_truncated = choice.get("finish_reason") == "length"  # type: ignore[union-attr]
            return "" if is_truncated else self._redact_key(text.strip())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            body_excerpt = self._redact_key(body.decode(errors="replace"))[:300]
            remedy = (
                "Set a valid API key in the --key-variable variable."
                if status_code in (401, 403)
                else "Check --model and the path of --endpoint, which usually ends in /v1."
            )
            raise InputError(
                f"{self.endpoint} returned no chat completion (status {status_code}: "
                f"{body_excerpt!r}). {remedy}"
            ) from None

    def _post_request(self, payload: dict[str, Any]) -> tuple[int, bytes]:
        """POST `payload` and return the status code and up to `MAX_REPLY_BYTES` of the body."""

        def add_authorization(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if self.api_key:
                request.headers["Authorization"] = f"Bearer {self.api_key}"
            return request

        url = self.endpoint.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        try:
            with requests.Session() as session:
                session.mount(f"{urlsplit(url).scheme}://", HTTPAdapter(max_retries=RETRY_POLICY))
                # Redirects are disabled, so the sentences and the key reach only `endpoint`.
                with session.post(
                    url,
                    json=payload,
                    auth=add_authorization,
                    timeout=(15, self.timeout_s),
                    allow_redirects=False,
                    stream=True,
                ) as response:
                    return response.status_code, response.raw.read(MAX_REPLY_BYTES, True)
        except (requests.RequestException, HTTPError) as error:
            raise InputError(
                f"The request to {self.endpoint} failed ({type(error).__name__}). Check that the "
                "server is running, and repeat the command to resume."
            ) from None

    def _redact_key(self, text: str) -> str:
        """Remove `api_key` from `text`. Some servers echo the request."""
        return text.replace(self.api_key, "[key]") if self.api_key else text
