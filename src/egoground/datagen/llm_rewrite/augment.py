"""Rewriting of a dataset's sentences, with a journal file for resuming."""

import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.json_stream import iterate_json_list
from egoground.benchmark.writing import write_sentences
from egoground.datagen.llm_rewrite.chat_client import ChatClient
from egoground.datagen.llm_rewrite.rewriter import RewriteRejectedError, SentenceRewriter
from egoground.errors import InputError
from egoground.utils.file_io import write_file
from egoground.utils.logging import logger, track_progress
from egoground.utils.output_directory import acquire_output_directory

JOURNAL_FORMAT, JOURNAL_VERSION = "egoground-rewrites", 1
OUTCOME_KEPT = "kept"

JournalEntry = dict[str, Any]
"""One journal line: `position`, `outcome`, and the accepted `record` or the rejected `reply`."""


def augment_sentences(
    dataset: Dataset,
    client: ChatClient,
    output_path: Path,
    count: int,
    max_attempts: int = 2,
    worker_count: int = 4,
    seed: int = 0,
) -> Counter[str]:
    """Write the sentences of `dataset` and the rewrites of `count` of them to `output_path`.

    The rewrites of earlier runs are kept, even beyond `count`. Return the number of sentences per
    outcome.
    """
    assert dataset.sentences_path
    journal_path = output_path.with_name(f"{output_path.name}.journal")
    if output_path.exists() and not journal_path.is_file():
        raise InputError(
            f"{output_path} exists and was not written by `egoground augment`. Pass a new --out."
        )
    indices = list(islice(_iterate_candidates(dataset, seed), count))
    if not indices:
        raise InputError(
            f"{dataset.sentences_path} has no sentence that names exactly one labeled target. Pass "
            "the sentences of a training split with --sentences."
        )
    header = {
        "format": JOURNAL_FORMAT,
        "version": JOURNAL_VERSION,
        "model": client.model,
        "seed": seed,
    }
    with acquire_output_directory(output_path, exclusive=False) as directory:
        directory.check_unmodified(output_path.name)
        header["data"] = dataset.compute_fingerprint()[:16]
        entry_by_file_index = _resume_journal(journal_path, header)
        file_indices = dataset.sentence_table.file_indices
        pending = [index for index in indices if file_indices[index] not in entry_by_file_index]
        if completed_count := len(indices) - len(pending):
            logger.info(
                f"Resuming: {completed_count:,} of {len(indices):,} sentences are complete."
            )
        rewrite_sentence = partial(_rewrite_sentence, dataset, client, max_attempts, seed)
        with journal_path.open("a", encoding="utf-8") as journal:
            results = _map_unordered(rewrite_sentence, pending, worker_count)
            for entry in track_progress(results, "Rewriting", len(pending)):
                print(json.dumps(entry), file=journal, flush=True)
                entry_by_file_index[entry["position"]] = entry
        entries = [entry for _, entry in sorted(entry_by_file_index.items())]
        rewrites = [entry["record"] for entry in entries if entry["outcome"] == OUTCOME_KEPT]
        originals = iterate_json_list(dataset.sentences_path)
        with directory.replace_file(output_path.name):
            write_sentences(output_path, chain(originals, rewrites))
    return Counter(entry["outcome"] for entry in entries)


def _iterate_candidates(dataset: Dataset, seed: int) -> Iterator[int]:
    """Yield single-target sentence indices in an order fixed by `seed`, so `count` can grow."""
    for index in np.random.default_rng(seed).permutation(len(dataset.sentences)):
        if dataset.has_spans[index] and len(dataset.sentences[index].target_rows) == 1:
            yield int(index)


def _rewrite_sentence(
    dataset: Dataset, client: ChatClient, max_attempts: int, seed: int, sentence_index: int
) -> JournalEntry:
    rewriter = SentenceRewriter.from_dataset(dataset, sentence_index)
    file_index = rewriter.sentence.file_index
    entry: JournalEntry = {"position": file_index, "outcome": "no fact to add"}
    request_seeds = np.random.default_rng([seed, file_index]).integers(2**31, size=max_attempts)
    provenance = {"rewrite_of": file_index, "rewritten_by": client.model}
    for request_seed in request_seeds.tolist() if rewriter.new_predicates else ():
        reply = client.request_completion(rewriter.build_messages(), request_seed)
        try:
            record = rewriter.parse_reply(reply) | provenance
            return {"position": file_index, "outcome": OUTCOME_KEPT, "record": record}
        except RewriteRejectedError as error:
            entry |= {"outcome": str(error), "reply": reply[:1000]}
    return entry


def _map_unordered(
    function: partial[JournalEntry], indices: list[int], worker_count: int
) -> Iterator[JournalEntry]:
    """Yield `function(index)` in completion order.

    At most `worker_count` calls are submitted at a time, so an error or Ctrl-C stops the requests.
    After an error, the results of the calls in progress are still yielded.
    """
    pending = iter(indices)
    with ThreadPoolExecutor(worker_count) as executor:
        futures = {executor.submit(function, index) for index in islice(pending, worker_count)}
        first_error = None
        while futures:
            done, futures = wait(futures, return_when=FIRST_COMPLETED)
            for future in done:
                first_error = first_error or future.exception()
                if not future.exception():
                    yield future.result()
            if not first_error:
                next_indices = islice(pending, len(done))
                futures |= {executor.submit(function, index) for index in next_indices}
        if first_error:
            raise first_error


def _resume_journal(journal_path: Path, header: dict[str, Any]) -> dict[int, JournalEntry]:
    """Return the journal's entries by `position`, and rewrite it without a truncated last line."""
    lines = journal_path.read_bytes().split(b"\n")[:-1] if journal_path.is_file() else []
    try:
        stored_header, *entries = map(json.loads, lines or [json.dumps(header).encode()])
        entry_by_file_index = {entry["position"]: entry for entry in entries}
        changed_keys = [key for key in header if stored_header[key] != header[key]]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{journal_path} is corrupt ({error}). Pass a new --out.") from error
    # A run that received no reply, as with a misspelled --model, does not fix the header.
    if changed_keys and not any("record" in entry or "reply" in entry for entry in entries):
        entries, entry_by_file_index = [], {}
    elif changed_keys:
        key = changed_keys[0]
        raise InputError(
            f"{journal_path} was written with {key}={stored_header[key]!r}, but this run has "
            f"{key}={header[key]!r}. Repeat the original command to resume, or pass a new --out."
        )
    write_file(journal_path, "".join(json.dumps(line) + "\n" for line in (header, *entries)))
    return entry_by_file_index
