"""Compares the logprobs of the tokens that the server decoded with the reference's."""

from typing import Any

import numpy as np

from infersan import errors
from infersan.reference import verdict
from infersan.reference.settings import NotCoveredError, Passage
from infersan.verify import progress
from infersan.verify.local import Local
from infersan.verify.model import Evidence, NoVerdict, Options


def compare(local: Local, evidence: Evidence, options: Options) -> dict[str, Any] | None:
    """Also gives each exchange its ratio. None if no answer can be scored."""
    import torch

    from infersan.reference import runner

    scored = [each for each in evidence.exchanges if each.decoded]
    if not scored:
        return None
    passages = [
        Passage(each.prompt + each.decoded, len(each.prompt) - 1, evidence.adapter)
        for each in scored
    ]
    served = [
        np.array([token.logprob for token in each.answer.tokens[: len(each.decoded)]])
        for each in scored
    ]
    length = sum(len(passage.tokens) for passage in passages)
    seconds = len(passages) * local.seconds(length // len(passages))
    wait = f", which may take {seconds / 60:,.0f} minutes" if seconds > 90 else ""
    title = f"running the checkpoint over {length:,} tokens on {options.device}{wait}"
    with progress.stage(title, 100) as bar:
        try:
            scores = runner.score(
                local.folder,
                passages,
                options.choices,
                device=options.device,
                progress=lambda done, total: bar.update(100 * done // total - bar.n),
            )
        except (MemoryError, torch.OutOfMemoryError):
            raise NoVerdict(
                f"the reference ran out of memory on {options.device}; choose another --device, "
                "or send fewer or shorter prompts"
            ) from None
        except NotCoveredError:
            raise
        except Exception as error:  # uncaught, it would exit with 1, which means "differs"
            raise NoVerdict(f"the reference failed with {errors.describe(error)}") from None
    for exchange, logprobs, score in zip(scored, served, scores, strict=True):
        exchange.ratio = verdict.ratio(logprobs, score)
    judgement = verdict.judge(served, scores)
    gaps = [abs(ours - each.exact.logprobs) for ours, each in zip(served, scores, strict=True)]
    rounding = [abs(each.rounded.logprobs - each.exact.logprobs) for each in scores]
    return {
        "outcome": judgement.outcome,
        "ratio": float(judgement.ratio),
        "limit": float(judgement.limit),
        "tokens": int(judgement.tokens),
        "error": _mean(gaps),
        "rounding": _mean(rounding),
        # The prefill gives an answer's first token, and decode steps give the others.
        "prefill_error": _mean([each[:1] for each in gaps]),
        "decode_error": _mean([each[1:] for each in gaps]),
    }


def _mean(arrays: list[Any]) -> float:
    joined = np.concatenate(arrays)
    return float(joined.mean()) if joined.size else 0.0
