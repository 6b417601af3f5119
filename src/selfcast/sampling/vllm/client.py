"""JSON over HTTP to one server, with a deadline and bounded retries."""

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp

from selfcast.config.sampler import SamplerConfig
from selfcast.errors import SelfcastError

Result = TypeVar("Result")

_CONNECT_SECONDS = 10
_PASSING = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS)
RESUME = "then repeat this command, which resumes from the last checkpoint"


class Refused(SelfcastError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Client:
    """Its event loop has a thread of its own: the caller's may run one already, and has to stay free for Ctrl-C."""

    def __init__(self, config: SamplerConfig) -> None:
        self._config, self._url = config, config.url.rstrip("/")
        self.name = f"the vLLM server at {self._url}"
        self._reached = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self._wait(self._open())

    def call(self, path: str, body: Any = None) -> Any:
        """POST the body, or GET if there is none."""
        return self.call_each(path, [body], lambda answer: answer)[0]

    def call_each(self, path: str, bodies: Sequence[Any], read: Callable[[Any], Result]) -> list[Result]:
        return self._wait(self._call_each(path, bodies, read))

    def close(self) -> None:
        self._wait(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # closes the connections, upon which the server drops their requests

    async def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # the server closes idle ones after 5 s
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            trust_env=False,  # no proxy
        )

    async def _call_each(self, path: str, bodies: Sequence[Any], read: Callable[[Any], Result]) -> list[Result]:
        slots, patience = asyncio.Semaphore(self._config.concurrency), self._config.timeout_seconds

        async def one(body: Any) -> Result:
            async with slots:
                answer = await self._call(path, body)
            if not deadline.expired():  # any answer shows that the server works through the queue
                deadline.reschedule(self._loop.time() + patience)
            return read(answer)

        try:
            async with asyncio.timeout(patience) as deadline, asyncio.TaskGroup() as group:
                tasks = [group.create_task(one(body)) for body in bodies]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except TimeoutError:
            raise SelfcastError(
                f"{self.name} gave no answer for {patience:g} s: restart it or raise sampler.timeout_seconds, {RESUME}"
            ) from None
        return [task.result() for task in tasks]

    async def _call(self, path: str, body: Any) -> Any:
        method = "GET" if body is None else "POST"
        for attempt in range(self._config.retries + 1):
            if attempt:
                await asyncio.sleep(min(2 ** (attempt - 1), 60))
            try:
                async with self._session.request(
                    method, self._url + path, json=body, allow_redirects=False
                ) as response:
                    status, text = response.status, await response.text(errors="replace")
            except aiohttp.ClientError as error:
                reason = str(error) or type(error).__name__
                if not self._reached:
                    raise SelfcastError(f"cannot reach {self.name} ({reason}): start it, or set sampler.url") from None
                continue
            self._reached, reason = True, f"HTTP {status}"
            if status not in _PASSING:
                return self._parse(path, status, text)
        raise SelfcastError(f"lost {self.name} ({reason}): start it again, {RESUME}")

    def _parse(self, path: str, status: int, text: str) -> Any:
        try:
            answer = json.loads(text or "null")
            if status == HTTPStatus.OK:
                return answer
            text = answer["error"]["message"]
        except (ValueError, KeyError, TypeError):
            pass
        reason = " ".join(text.split())[:300]
        raise Refused(f"{self.name} answered {path} with HTTP {status}: {reason}", status, reason)
