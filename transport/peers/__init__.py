"""How an engine's followers reach its leader. Only `server` and `client` load aiohttp."""
