"""`Service` and `WorkService` over HTTP, and the worker that uses them."""
