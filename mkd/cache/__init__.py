"""The KV cache: its pools, the page table, and the check between them."""
