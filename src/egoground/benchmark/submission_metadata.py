"""The header of a submission. The CLI derives flags from it, so it imports no heavy library."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SubmissionMetadata:
    """Metadata of a submission for the test split."""

    # The order is that of `results.SUBMISSION_FIELDS`.

    method: str = "egoground"
    team: str = ""
    authors: str = ""
    email: str = ""
    institution: str = ""
    country: str = ""
