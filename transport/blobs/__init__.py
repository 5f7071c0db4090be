"""Large values over HTTP, streamed apart from the calls that refer to them."""
