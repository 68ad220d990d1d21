"""The `rwkv-rlhf cache` command, which shows or clears the cache of tokenised datasets."""

from rwkv_rlhf import console
from rwkv_rlhf.data.tokenized.cache import cache_entries, cache_folder, remove_cache_entry
from rwkv_rlhf.options.commands import CacheOptions
from rwkv_rlhf.options.run import DataOptions


def cache(options: CacheOptions) -> None:
    """Prints the size of the cache of tokenised datasets, and empties it with `--clear`."""
    folder = cache_folder(DataOptions(cache_dir=options.cache_dir))
    entries = cache_entries(folder)
    size = console.format_bytes(sum(entries.values()))
    console.out.print(f"{folder} holds {len(entries):,} entries, {size} in all.", soft_wrap=True)
    if options.clear:
        removed = sum(map(remove_cache_entry, entries))
        busy = f" {len(entries) - removed:,} are being built." if removed < len(entries) else ""
        console.out.print(f"Removed {removed:,}.{busy}")
