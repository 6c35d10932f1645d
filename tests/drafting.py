"""Ways to make an engine draft, and to see what it drafts."""

import numpy as np

from mkd.scheduler.drafting import Costs
from mkd.worker import compiled

FREE = Costs(lambda rows, drafts: 1.0, lambda rows: 0.0)


def make_drafts_free(patch):
    """Engines that are made from now on check every draft that they can get."""
    patch.setattr("mkd.engine.drafts.Costs", lambda step, draft: FREE)


def watch_drafts(patch):
    """A list that gains the first row's logits, [drafts, vocab], from each step that makes any."""
    seen, drafting = [], compiled.drafting

    def watched(*key):
        def run(*arguments):
            cache, (results, carried, logits) = drafting(*key)(*arguments)
            if logits:
                seen.append(np.stack(logits)[:, 0])
            return cache, (results, carried, logits)

        return run

    patch.setattr(compiled, "drafting", watched)
    make_drafts_free(patch)
    return seen
