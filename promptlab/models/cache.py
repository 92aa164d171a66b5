"""Every valid reply, in SQLite, from the moment that it arrives."""

import sqlite3
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import orjson
from tenacity import retry, retry_if_exception_message, stop_after_delay, wait_random

from promptlab.errors import PromptlabError
from promptlab.files import writing
from promptlab.models.request import Reply, Request
from promptlab.models.responses import prompt_was_cut, without_stored_reasoning
from promptlab.redaction import MASK, conceal, redact_data, reveal

# Append only: the position of a step is the format version that it upgrades from.
MIGRATIONS = [
    [
        "CREATE TABLE replies (key TEXT PRIMARY KEY, salt TEXT, reply TEXT NOT NULL)",
        "CREATE INDEX salted ON replies (salt) WHERE salt IS NOT NULL",
        "CREATE TABLE unfinished (run TEXT PRIMARY KEY, salt TEXT NOT NULL, started REAL NOT NULL)",
    ],
    # Replies gain their message and time, and secrets become markers. Earlier rows are mended when read.
    [
        "CREATE TABLE notes (topic TEXT, key TEXT, value TEXT NOT NULL, time REAL, PRIMARY KEY (topic, key))",
        "INSERT INTO notes SELECT run, 'salt', json_quote(salt), started FROM unfinished",
    ],
]

_RESUME_WITHIN = 6 * 3600
_NOTES_LAST = 7 * 24 * 3600
_DROP_FINISHED_ANSWERS = """
    DELETE FROM replies WHERE salt IS NOT NULL
    AND salt NOT IN (SELECT trim(value, '"') FROM notes WHERE key = 'salt' AND time > ?)
"""
_SPARE_BYTES = 8_000_000
# Replies that a full disk turned away. A notebook's next run stores them.
_unsaved: dict[Path, dict[str, tuple[str | None, str]]] = {}


class Cache:
    """Several processes may share one."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "cache.sqlite"
        self._spare: IO[bytes] | None = None
        self._unsaved = _unsaved.setdefault(self.path, {})
        with self._explained():
            self._db = sqlite3.connect(self.path, timeout=30, isolation_level=None)
            try:
                self._upgrade()
                self._flush()
            except BaseException:
                self._db.close()
                raise

    # Switching a new file to WAL does not wait for another process's lock.
    @retry(
        retry=retry_if_exception_message(match=".*locked"),
        wait=wait_random(0, 0.1),
        stop=stop_after_delay(30),
        reraise=True,
    )
    def _upgrade(self) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise PromptlabError(f"{self.path} was written by a newer promptlab. Upgrade promptlab.")
            for step, statements in enumerate(MIGRATIONS[version:], version + 1):
                for statement in [*statements, f"PRAGMA user_version = {step}"]:
                    self._db.execute(statement)

    def get(self, request: Request) -> Reply | None:
        """The reply as the model gave it, or None if that is not known."""
        with self._explained():
            stored = self._select("SELECT reply FROM replies WHERE key = ?", request.key)
            reply = Reply.from_json(stored) if stored else None
        if reply is None or prompt_was_cut(request, reply):
            return None
        if reply.time:
            return reply
        # Version 1 masked secrets for good. In a judge's reason that does no harm.
        reply = without_stored_reasoning(reply)
        masked = MASK in reply.text and not request.judging
        return None if masked or reply.unanswered else reply

    def reserve_space(self) -> None:
        """Hold back some disk, so that replies in flight when it fills up can still be stored."""
        if self._spare is None:
            with writing(self.path):
                self._spare = tempfile.TemporaryFile(dir=self.path.parent, buffering=0)  # noqa: SIM115
                self._spare.write(bytes(_SPARE_BYTES))

    def put(self, request: Request, reply: Reply) -> None:
        self._unsaved[request.key] = (request.salt or None, conceal(reply.to_json()))
        with self._explained():
            try:
                self._flush()
            except sqlite3.OperationalError:
                if self._spare:
                    self._spare.close()
                with suppress(sqlite3.OperationalError):
                    self._flush()
                raise

    def _flush(self) -> None:
        for key, row in list(self._unsaved.items()):
            self._db.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", (key, *row))
            del self._unsaved[key]

    def note(self, topic: str, key: str, value: Any) -> None:
        """Keep what a later run can use: an unfinished run's progress, or what was learnt of a model."""
        row = (topic, key, conceal(orjson.dumps(value, default=str).decode()), time.time())
        with self._explained():
            self._db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?, ?)", row)

    def noted(self, topic: str, key: str, within: float = _NOTES_LAST) -> Any:
        query = "SELECT value FROM notes WHERE topic = ? AND key = ? AND time > ?"
        with self._explained():
            return orjson.loads(self._select(query, topic, key, time.time() - within) or "null")

    def progress(self, run: str, key: str) -> Any:
        """What this run noted before it was interrupted, if that was lately."""
        return self.noted(run, key, _RESUME_WITHIN)

    def begin(self, run: str) -> str:
        """A salt that makes answers fresh: a new one, unless this run was lately interrupted."""
        with self._explained(), self._db:
            # Two runs that begin together then get one salt, and share their answers.
            self._db.execute("BEGIN IMMEDIATE")
            self._db.execute(_DROP_FINISHED_ANSWERS, (time.time() - _RESUME_WITHIN,))
            if not (salt := self.progress(run, "salt")):
                salt = uuid.uuid4().hex
                self.note(run, "salt", salt)
        return str(salt)

    def finish(self, run: str) -> None:
        """Forget a run's progress, so that the next one starts afresh."""
        expired = time.time() - _NOTES_LAST
        with self._explained():
            self._db.execute("DELETE FROM notes WHERE topic = ? OR time < ?", (run, expired))

    def _select(self, query: str, *values: object) -> str | None:
        """The one text that the query finds, with its secrets restored."""
        row = self._db.execute(query, values).fetchone()
        return reveal(row[0]) if row else None

    def log_invalid(self, request: Request, text: str, problem: str) -> None:
        entry = {"time": time.time(), "model": request.model.name, "problem": problem, "reply": text}
        with suppress(OSError), self.path.with_name("invalid-replies.jsonl").open("ab") as log:
            log.write(orjson.dumps(redact_data(entry)) + b"\n")

    def close(self) -> None:
        if self._spare:
            self._spare.close()
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError, TypeError) as error:
            code = getattr(error, "sqlite_errorname", "")
            if any(sign in code for sign in ("FULL", "IOERR", "READONLY", "CANTOPEN", "BUSY", "PERM")):
                raise PromptlabError(
                    f"Cannot write to the cache {self.path}: {error}. Free some disk space, or check that "
                    "the folder is writable and not locked, then run again. The replies so far are kept."
                ) from None
            raise PromptlabError(
                f"The cache {self.path} is damaged ({error}). Move it away, with its -wal and -shm files, "
                "and run again. To save its replies first: sqlite3 MOVED .recover | sqlite3 cache.sqlite"
            ) from None
