"""The sizes of an engine's pools, and the few shapes to which its steps are padded."""

from collections.abc import Sequence
from dataclasses import dataclass

from mkd.base.arithmetic import bucket_for, buckets, ceil_div, round_up
from mkd.config import DECODE_CHUNK, Phase
from mkd.phase.groups import CacheGroup

LARGEST_BATCH = 4096
_SHORTEST_CHUNK, _MOST_PREFILL_ROWS = 16, 16
FEWEST_KNOWN_TOKENS = 8  # that are worth a decode step of their own
_FEWEST_PREFILL_SLOTS = 3  # the snapshot that a prompt starts from, its own slot, and one to go on in


@dataclass(frozen=True)
class Sizes:
    """What an engine chose, from its options and the memory that it found."""

    page_size: int
    prefill_pages: int
    decode_pages: int
    max_context: int
    max_batch: int
    prefill_chunk: int
    max_queue: int
    prefill_budget: int | None = None
    has_few_shapes: bool = False  # steps are padded further, so that there are fewer to compile
    token_ways: int = 1  # devices among which the decode pool's pages are divided
    prefill_groups: tuple[CacheGroup, ...] = (CacheGroup(layers=()),)  # a drafter's is the last
    decode_groups: tuple[CacheGroup, ...] = (CacheGroup(layers=()),)
    draft_tokens: int = 0  # the most that a step checks for one request
    draft_batch: int = 0  # a step with more rows has no drafts
    drafts_on_device: bool = False  # by MTP or EAGLE-3
    snapshot_pages: int = 1  # the prefill pool has a slot of recurrent state for every so many pages
    slots_each: int = 1  # and the decode pool so many for each request

    @property
    def table_width(self) -> int:
        return self.pages_for(self.max_context)

    @property
    def longest_request(self) -> int:
        """The most tokens that one request can have, prompt and output together."""
        return min(self.max_context, self.longest_in("decode"))

    @property
    def decode_chunk(self) -> int:
        """The most known tokens that a decode step takes for one request."""
        return min(DECODE_CHUNK, self.prefill_chunk) if self.prefill_chunk >= FEWEST_KNOWN_TOKENS else 1

    def groups(self, phase: Phase) -> tuple[CacheGroup, ...]:
        return self.prefill_groups if phase == "prefill" else self.decode_groups

    def most_added(self, phase: Phase) -> int:
        """To one request, beyond what has been recorded. With overlap, two decode steps are in flight."""
        if phase == "prefill":
            return self.prefill_chunk
        drafts_written = 3 * self.draft_tokens if self.drafts_on_device else self.draft_tokens
        return max(self.decode_chunk, 2 + drafts_written)

    def group_pages(self, phase: Phase) -> list[int]:
        """Of each cache group. A window, a wide copy or state gets no more decode pages than a batch holds.

        In the prefill pool, pages that have left a window are still of use to the prefix cache.
        """
        if phase == "prefill":
            slots = self.prefill_pages and _FEWEST_PREFILL_SLOTS + self.prefill_pages // self.snapshot_pages
            return [slots if group.is_recurrent else self.prefill_pages for group in self.prefill_groups]
        for_a_batch = [
            self.max_batch * self.slots_each
            if group.is_recurrent
            else round_up(self.max_batch * most, self.token_ways)
            for group, most in zip(self.decode_groups, self.most_pages_held(phase), strict=True)
        ]
        return [min(self.decode_pages, pages) for pages in for_a_batch]

    def slots(self, phase: Phase) -> int:
        """Of recurrent state, if the model has any."""
        counts = zip(self.groups(phase), self.group_pages(phase), strict=True)
        return sum(count for group, count in counts if group.is_recurrent)

    def most_pages_held(self, phase: Phase) -> list[int]:
        """By one request in each cache group, however long it is."""
        return [group.most_pages(self.most_added(phase), self.page_size) for group in self.groups(phase)]

    def longest_in(self, phase: Phase) -> int:
        """The most tokens of one request that this pool has room for."""
        pages = self.prefill_pages if phase == "prefill" else self.decode_pages
        return pages * self.page_size if pages < max(self.most_pages_held(phase)) else self.max_context

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    @property
    def prefill_widths(self) -> list[int]:
        """The lengths to which the rows of a prefill step are padded."""
        widths = buckets(_SHORTEST_CHUNK, self.prefill_chunk)
        return sorted({max(widths[-1] // 8, _SHORTEST_CHUNK), widths[-1]}) if self.has_few_shapes else widths

    @property
    def decode_heights(self) -> list[int]:
        """The numbers of rows to which a decode step is padded."""
        heights = buckets(1, self.max_batch)
        if not self.has_few_shapes:
            return heights
        # Rows of padding read no KV and no expert, so up to 32 they should cost a GPU little.
        return [height for height in heights if height in (2, heights[-1]) or height >= 32]

    def step_shapes(self, phase: Phase) -> list[tuple[int, int]]:
        """The rows, and tokens a row, of every step that the phase can run."""
        if phase == "decode":
            shapes = [(height, 1) for height in self.decode_heights]
            shapes += [(height, self.draft_tokens + 1) for height in self._draft_heights]
            return list(dict.fromkeys([*shapes, (1, self.decode_chunk)])) if self.decode_chunk > 1 else shapes
        return sorted(
            {(rows, width) for width in self.prefill_widths for rows in (1, self.prefill_rows(width))}
        )

    def drafts_made(self, phase: Phase, height: int, width: int) -> list[int]:
        """How many a drafter on the device may be asked for, after a step of this shape."""
        is_drafted = height in self._draft_heights and width in (1, self.draft_tokens + 1)
        return [0, self.draft_tokens] if self.drafts_on_device and phase == "decode" and is_drafted else [0]

    @property
    def carried_shape(self) -> tuple[int, ...]:
        """Of what one decode step leaves for the next. Engines that differ in `max_batch` share it."""
        return (LARGEST_BATCH, 2 * self.draft_tokens + 1) if self.drafts_on_device else (LARGEST_BATCH,)

    @property
    def _draft_heights(self) -> list[int]:
        most = min(self.draft_batch, self.max_batch)
        tallest = bucket_for(most, self.decode_heights) if most else 0
        return [height for height in self.decode_heights if height <= tallest]

    def prefill_rows(self, longest: int) -> int:
        """How many prompts a prefill step holds, if the longest adds so many tokens."""
        fitting = self.prefill_chunk // bucket_for(longest, self.prefill_widths)
        return max(min(fitting, self.max_batch, _MOST_PREFILL_ROWS), 1)

    def is_worth_batching(self, lengths: Sequence[int]) -> bool:
        """Several prompts are padded to a full step. Under half full, it is slower than a step for each."""
        apart = [bucket_for(length, self.prefill_widths) for length in lengths]
        return 2 * sum(apart) >= max(apart) * self.prefill_rows(max(lengths))
