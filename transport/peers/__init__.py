"""How an engine's followers reach its leader. Only `serving` and `calling` load aiohttp."""
