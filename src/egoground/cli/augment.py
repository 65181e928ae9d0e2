"""`egoground augment`."""

import os
from dataclasses import dataclass
from pathlib import Path

import tyro

from egoground.errors import InputError

MAX_PARALLEL, MAX_ATTEMPTS = 256, 20


@dataclass(frozen=True)
class Augment:
    """Rewrite training sentences with more anchors using a language model. Rerun to resume."""

    data_root: tyro.conf.Positional[Path]
    """Root directory of a dataset in EmbodiedScan's format. Images are not read."""
    endpoint: str
    """Base URL of an OpenAI-compatible API (http://localhost:8000/v1). Receives the sentences."""
    model: str
    """Model name on the server."""
    out: Path
    """Output sentence file for `egoground train --sentences`: the originals, then the rewrites."""
    sentences: str | None = None
    """Input sentences: mini, full, complex or a file path. Default: mini if present, else full."""
    annotations: Path | None = None
    """Directory of the info and sentence files. Default: the data root."""
    count: int = 10_000
    """Number of randomly sampled sentences to rewrite."""
    attempts: int = 2
    """Maximum number of requests per sentence. The first rewrite that passes validation is kept."""
    parallel: int = 4
    """Number of concurrent requests."""
    temperature: float = 0.7
    """Sampling temperature of the model."""
    max_tokens: int = 128
    """Maximum number of tokens per reply. A reasoning model needs thousands."""
    key_variable: str = "EGOGROUND_API_KEY"
    """Name of the environment variable that contains the API key, if the server requires one."""
    seed: int = 0
    """Seed of the sentence sample and of each request."""

    def run(self) -> None:
        for name, minimum, maximum in (
            ("count", 1, 10**9),
            ("attempts", 1, MAX_ATTEMPTS),
            ("parallel", 1, MAX_PARALLEL),
            ("temperature", 0, 2),
            ("max_tokens", 1, 100_000),
            ("seed", 0, 2**32),
        ):
            value = getattr(self, name)
            if not minimum <= value <= maximum:
                flag = "--" + name.replace("_", "-")
                raise InputError(f"{flag} is {value}. Pass a value from {minimum} to {maximum:,}.")
        api_key = os.environ.get(self.key_variable, "").strip()
        if not api_key and self.key_variable != Augment.key_variable:
            # The message omits the value, which may be the key itself.
            raise InputError(
                "--key-variable is not the name of a non-empty environment variable. Export the "
                "API key in a variable and pass its name."
            )

        from egoground.benchmark.dataset import open_dataset
        from egoground.datagen.llm_rewrite.augment import OUTCOME_KEPT, augment_sentences
        from egoground.datagen.llm_rewrite.chat_client import ChatClient
        from egoground.training.splits import get_default_sentence_set

        client = ChatClient(self.endpoint, self.model, api_key, self.temperature, self.max_tokens)
        sentences = self.sentences or get_default_sentence_set(
            self.data_root, "train", self.annotations
        )
        dataset = open_dataset(self.data_root, "train", sentences, self.annotations)
        output_path = self.out.expanduser()
        outcomes = augment_sentences(
            dataset, client, output_path, self.count, self.attempts, self.parallel, self.seed
        )
        accepted_count, total_count = outcomes[OUTCOME_KEPT], outcomes.total()
        print(f"{output_path}: {accepted_count:,} rewrites of {total_count:,} sentences were kept.")
        for outcome, count in outcomes.most_common():
            if outcome != OUTCOME_KEPT:
                print(f"{count:>9,} {outcome}")
